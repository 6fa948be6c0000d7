import pytest
import torch
from torch import nn
from torch.export import Dim

import quantport as qp
from support.exported import agrees, int4_pte, mlp, rounded
from support.quantized import Lambda, snr


def test_int8_weights_stay_out_of_the_arena():
    x = torch.randn(1, 256)
    report = agrees(qp.quantize(mlp(), [x]), "executorch", x).report()
    assert report.flash <= 85_000
    assert 256 * 4 <= report.ram <= 4096


def test_int4_is_packed(tmp_path):
    *_, artifact = int4_pte()
    artifact.save(tmp_path)
    assert (tmp_path / "model.pte").stat().st_size == artifact.report().flash <= 60_000
    assert artifact.report().ram <= 64_000


def test_a_large_convolution_is_dequantized_in_slices():
    x = torch.randn(1, 64, 4, 4)
    report = agrees(qp.quantize(nn.Conv2d(64, 70, 3).eval(), [x]), "executorch", x).report()
    assert report.ram < 64_000 < 64 * 70 * 9 * 4


def test_what_a_kernel_rejects_is_refused():
    model = Lambda(lambda m, x: m.volume(rounded(x)), volume=nn.Conv3d(2, 3, 2))
    with pytest.raises(qp.QuantportError, match=r"layer 'volume': .*3-D or 4-D"):
        qp.compile(model, (torch.randn(1, 2, 4, 4, 4),), target="executorch")


def test_a_dynamic_axis_needs_a_bound_and_keeps_it():
    x = torch.randn(2, 4)
    quantized = qp.quantize(nn.Linear(4, 3).eval(), [x])
    with pytest.raises(qp.QuantportError, match="axis 0 of input 'input' has no upper bound"):
        qp.compile(quantized, (x,), target="executorch", dynamic_shapes=[{0: Dim("batch")}])
    artifact = agrees(quantized, "executorch", x, dynamic_shapes=[{0: Dim("batch", max=5)}])
    larger = torch.randn(6, 4)
    assert snr(quantized(larger[:5]), artifact(larger[:5])) > 45
    with pytest.raises(qp.QuantportError, match="size 6, but memory is planned for 5"):
        artifact(larger)
