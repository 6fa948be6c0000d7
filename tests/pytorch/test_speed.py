"""The speed patches change no result, and apply only on the releases that they were tested with."""

import sys
from contextlib import contextmanager
from operator import is_

import pytest
import torch
from torch import fx, nn

import quantport as qp
from quantport.pytorch import compat, speed
from quantport.pytorch.capture import capture
from support.quantized import Lambda, describe

PLACES = [
    compat.METADATA_COPIER,
    compat.OPERATOR_LISTER,
    compat.KERNEL_TYPE,
    compat.CALL_NAME_TEST,
    compat.ONNX_LIBRARY,
    compat.OBSERVER_NAMER,
    compat.SCALE_NAMER,
]

tested_releases = pytest.mark.skipif(
    not all(map(speed.is_tested, speed.TESTED)), reason="add this release to speed.TESTED first"
)


@contextmanager
def all_patches():
    with speed.quick_tracing(), speed.quick_pt2e(fx.Graph()), speed.quick_onnx_export():
        yield


def patchable_functions():
    kernels = [table[key] for table, key in compat.python_kernels(torch.ops.aten.gru.input)]
    kernels.append(fx.GraphModule.recompile)
    return [getattr(sys.modules[module], name) for module, name in PLACES] + kernels


@tested_releases
def test_the_patches_last_only_for_their_block_and_only_on_a_tested_release(monkeypatch):
    with all_patches():
        patched = patchable_functions()
    originals = patchable_functions()
    assert not any(map(is_, patched, originals))
    with pytest.raises(ZeroDivisionError), all_patches():
        _ = 1 / 0
    assert patchable_functions() == originals

    monkeypatch.setattr(compat, "installed_version", lambda library: "99.0.0")
    with all_patches():
        assert patchable_functions() == originals


@tested_releases
def test_results_are_the_same_without_the_patches(monkeypatch, tmp_path):
    def forward(m, x):
        m.past.copy_(m.layer_10(m.layer_1(m.gru(x)[0][:, -1] + m.past)))
        return m.past * 2

    layers = {"layer_1": nn.Linear(4, 4), "layer_10": nn.Linear(4, 4)}  # one name starts the other
    model = Lambda(forward, gru=nn.GRU(3, 4, batch_first=True), past=torch.ones(1, 4), **layers)
    x = torch.randn(1, 2, 3)

    def results():
        quantized = qp.quantize(model, [x])
        onnx = qp.compile(quantized, x, target="onnx").save(tmp_path)[0].read_bytes()
        return quantized.code, describe(capture(quantized, x).exported), onnx

    quick = results()
    monkeypatch.setattr(speed, "TESTED", {"torch": (), "torchao": ()})
    assert results() == quick
