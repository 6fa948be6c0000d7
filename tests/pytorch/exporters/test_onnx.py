import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torchao.quantization.pt2e import move_exported_model_to_eval, qat_utils
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import quantport as qp
import support.exported
from quantport.pytorch.ops.onnx import TRANSLATIONS
from support.exported import agrees, by_channel, codes, decomposed, rounded, scales, xnnpack
from support.quantized import Lambda, snr

SESSION = Path(support.exported.__file__).with_name("onnx_session.py")
BATCH = [{0: Dim("batch")}]


@pytest.fixture
def only_conv2d_patterns(monkeypatch):
    """torchao exports some 100 patterns to find convolutions with norms, most for other kinds."""

    def narrowed(helper):
        return lambda m, conv, *rest, **more: (
            helper(m, conv, *rest, **more) if conv is F.conv2d else m
        )

    for name in ("_fuse_conv_bn_qat_helper", "_fold_conv_bn_qat_helper"):
        monkeypatch.setattr(qat_utils, name, narrowed(getattr(qat_utils, name)))


def trained_with_quantization(x):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    module = torch.export.export(model, (x,), dynamic_shapes=BATCH).module()
    prepared = prepare_qat_pt2e(module, xnnpack(is_per_channel=True, is_qat=True))
    prepared(x)
    return move_exported_model_to_eval(convert_pt2e(prepared))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is in x86 kernels")
def test_right_with_and_without_vnni(tmp_path, only_conv2d_patterns):
    batches = [torch.randn(size, 3, 8, 8) for size in (1, 5, 32)]
    quantized = trained_with_quantization(batches[2])
    artifact = qp.compile(quantized, batches[1], target="onnx", dynamic_shapes=BATCH)
    assert artifact.inputs[0].shape == ("batch", 3, 8, 8)
    artifact.save(tmp_path)
    program = torch.export.export(quantized, (batches[1],), dynamic_shapes=BATCH)
    for name, table in (("translated", TRANSLATIONS), ("stock", None)):
        torch.onnx.export(program, f=tmp_path / f"{name}.onnx", custom_translation_table=table)
    np.savez(tmp_path / "inputs.npz", *batches)

    def decibels(*emulator):
        files = ["model.onnx", "translated.onnx", "stock.onnx"]
        subprocess.run([*emulator, sys.executable, "-I", SESSION, *files], cwd=tmp_path, check=True)
        for file in files:
            results = map(torch.from_numpy, np.load(tmp_path / f"{file}.npz").values())
            yield min(map(snr, map(quantized, batches), results))

    ours, translated, _ = decibels()
    assert min(ours, translated) >= 40
    ours, translated, stock = decibels("qemu-x86_64", "-cpu", "Haswell")
    assert min(ours, translated) >= 40
    assert stock < 30, "the emulated CPU no longer shows the fault, so this test proves nothing"


@pytest.mark.parametrize(
    ("scheme", "weights", "activations"),
    [
        ("a8w8", TensorProto.UINT8, TensorProto.UINT8),
        ("a16w8", TensorProto.UINT8, TensorProto.INT16),
        ("a8w4", TensorProto.INT4, TensorProto.UINT8),
    ],
)
def test_standard_pairs(scheme, weights, activations, tmp_path):
    x = torch.randn(2, 128)
    quantized = qp.quantize(nn.Linear(128, 96).eval(), [x], scheme)
    qp.compile(quantized, (x,), target="onnx").save(tmp_path)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert {node.op_type for node in graph.node} == {"QuantizeLinear", "DequantizeLinear", "Gemm"}
    assert [x.data_type for x in graph.initializer if len(x.dims) == 2] == [weights]
    types = {x.name: x.data_type for x in graph.initializer}
    assert {types[n.input[2]] for n in graph.node if n.op_type == "QuantizeLinear"} == {activations}


@pytest.mark.parametrize("opset", [18, 21])
def test_translations_in_a_plain_export(opset):
    def forms(m, x):
        groups = decomposed.dequantize_per_channel_group(
            m.codes, m.group_steps, m.group_zeros, -8, 7, torch.int8, 4, torch.float32
        )
        wide = (m.steps, m.zeros, 1, -32768, 32767, torch.int16)
        channels = by_channel(decomposed.quantize_per_channel(x, *wide), m.steps, m.zeros, 1)
        return x @ groups.T, rounded(x, 2**-13, 5, -32768, 32767, torch.int16), channels

    model = Lambda(
        forms,
        codes=codes(6, 8, low=-8, high=7),
        group_steps=scales(6, 2),
        group_zeros=codes(6, 2, low=-3, high=3),
        steps=scales(8),
        zeros=codes(8, dtype=torch.int64),
    )
    x = torch.randn(3, 8)
    program = torch.onnx.export(
        model, (x,), custom_translation_table=TRANSLATIONS, opset_version=opset
    )
    onnx.checker.check_model(program.model_proto, full_check=True)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for expected, actual in zip(model(x), session.run(None, {"x": x.numpy()}), strict=True):
        assert snr(expected, torch.from_numpy(actual)) > 70


@pytest.mark.parametrize(
    "build", [lambda: nn.LSTM(3, 8, proj_size=4), lambda: nn.RNN(3, 8, nonlinearity="relu")]
)
def test_recurrent_layers_that_are_unrolled(build):
    x = torch.randn(2, 16, 3)
    agrees(qp.quantize(build().eval(), [x]), "onnx", x, decibels=50)
