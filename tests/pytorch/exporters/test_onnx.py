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
from quantport.pytorch.speed import quick_onnx_export, quick_tracing
from support.exported import (
    SideBySide,
    agrees,
    by_channel,
    codes,
    decomposed,
    rounded,
    scales,
    xnnpack,
)
from support.quantized import Lambda, calls, snr

SESSION = Path(support.exported.__file__).with_name("onnx_session.py")
BATCH = [{0: Dim("batch")}]


@pytest.fixture
def quick_patterns(monkeypatch):
    """torchao exports some 100 patterns to find convolutions with norms, most for other kinds.

    This skips those, and traces the rest without Dynamo.
    """
    export = torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: export(*a, **k | {"strict": False}))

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
    prepared = prepare_qat_pt2e(module, xnnpack("conv_bn_relu", is_per_channel=True, is_qat=True))
    prepared(x)
    quantized = move_exported_model_to_eval(convert_pt2e(prepared))
    assert not calls(quantized, "batch_norm")
    return quantized


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fault is in x86 kernels")
def test_right_with_and_without_vnni(tmp_path, quick_patterns):
    batches = [torch.randn(size, 3, 8, 8) for size in (1, 5, 32)]
    quantized = trained_with_quantization(batches[2])
    artifact = qp.compile(quantized, batches[1], target="onnx", dynamic_shapes=BATCH)
    assert artifact.inputs[0].shape == ("batch", 3, 8, 8)
    artifact.save(tmp_path)
    program = torch.export.export(quantized, (batches[1],), dynamic_shapes=BATCH)
    with quick_onnx_export(), quick_tracing():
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


def test_standard_pairs(tmp_path):
    expected = {  # the types of the weights and of the activations
        "a8w8": (TensorProto.UINT8, TensorProto.UINT8),
        "a16w8": (TensorProto.UINT8, TensorProto.INT16),
        "a8w4": (TensorProto.INT4, TensorProto.UINT8),
    }
    inputs = [torch.randn(2, 128) for _ in expected]
    models = [
        qp.quantize(nn.Linear(128, 96).eval(), [x], scheme)
        for x, scheme in zip(inputs, expected, strict=True)
    ]
    qp.compile(SideBySide(*models), inputs, target="onnx").save(tmp_path)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert {node.op_type for node in graph.node} == {"QuantizeLinear", "DequantizeLinear", "Gemm"}
    types = {x.name: x.data_type for x in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    for output, (weights, activations) in zip(graph.output, expected.values(), strict=True):
        leaving = producers[producers[output.name].input[0]]
        entering, weight = (producers[name] for name in producers[leaving.input[0]].input[:2])
        assert types[weight.input[0]] == weights
        assert types[entering.input[2]] == types[leaving.input[2]] == activations
    assert sum(len(x.dims) == 2 for x in graph.initializer) == len(expected)


def test_torchao_int4_groups():
    model = support.exported.with_int4_groups(support.exported.AddLinearClamp().eval(), 4)
    agrees(model, "onnx", torch.randn(3, 4))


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
    with quick_onnx_export(), quick_tracing():
        program = torch.onnx.export(
            model, (x,), custom_translation_table=TRANSLATIONS, opset_version=opset
        )
    onnx.checker.check_model(program.model_proto, full_check=True)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for expected, actual in zip(model(x), session.run(None, {"x": x.numpy()}), strict=True):
        assert snr(expected, torch.from_numpy(actual)) > 70


def test_recurrent_layers_that_are_unrolled():
    x = torch.randn(2, 16, 3)
    layers = nn.LSTM(3, 8, proj_size=4), nn.RNN(3, 8, nonlinearity="relu")
    model = SideBySide(*(qp.quantize(layer.eval(), [x]) for layer in layers))
    agrees(model, "onnx", x, x.clone(), decibels=50)
