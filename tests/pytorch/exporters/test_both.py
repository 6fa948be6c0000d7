"""What holds for ONNX and ExecuTorch alike."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import quantport as qp
from support import exported
from support.exported import SideBySide, agrees, by_channel, codes, decomposed, rounded, scales
from support.quantized import Lambda, snr

pytestmark = pytest.mark.parametrize("target", ["onnx", "executorch"])


@pytest.mark.quick("a16w8-onnx", "a8w4-executorch")
@pytest.mark.parametrize("scheme", ["a16w8", "a8w4"])
def test_static_schemes_with_channels_last(target, scheme):
    x = torch.randn(4, 3, 8, 8).to(memory_format=torch.channels_last)
    model = exported.small_cnn().to(memory_format=torch.channels_last)
    agrees(qp.quantize(model, [x], scheme), target, x, integer_only=True)


@cache
def at_8da4w():
    # Without the tanh, rounding the table's multiples of one step again would be full of ties.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(300, 64), nn.Tanh(), nn.Linear(64, 300)).eval()
    tokens = torch.randint(300, (2, 5))
    program = torch.export.export(model, (tokens,), dynamic_shapes=[{1: Dim.DYNAMIC}])
    return qp.quantize(program, [tokens], "8da4w"), tokens


def test_tokens_of_any_length_at_8da4w(target):
    quantized, tokens = at_8da4w()
    artifact = agrees(quantized, target, tokens, dynamic_shapes=[{1: Dim("length", max=9)}])
    assert artifact.inputs == [qp.TensorSpec("input", (2, "length"), torch.int64)]
    assert artifact.outputs[0].shape == (2, "length", 300)
    for length in (1, 9):
        other = torch.randint(300, (2, length))
        assert snr(quantized(other), artifact(other)) > 60
    assert artifact.report().flash < 300 * 64 * 1.5 + 16_000
    assert artifact.report().float_layers == ("1", "2")

    with pytest.raises(qp.QuantportError, match="layer '0'"):
        artifact(tokens + 300)
    assert snr(quantized(tokens), artifact(tokens)) > 60


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.randn(1, 2, 3))
        self.register_buffer("calls", torch.tensor([5]))
        self.conv = nn.Conv1d(2, 3, 4)

    def forward(self, newChunk, gain):
        window = torch.cat([self.history, newChunk], 2)
        self.history.copy_(window[:, :, -3:])
        self.calls.add_(1)
        return {"y": self.conv(window) * gain.float(), "calls": self.calls * 2}


def test_state_persists_until_reset(target):
    samples = [(torch.randn(1, 2, 2), torch.tensor([i + 1], dtype=torch.uint8)) for i in range(4)]
    quantized = qp.quantize(Streaming().eval(), samples)
    artifact = qp.compile(quantized, samples[0], target=target)
    assert [spec.name for spec in artifact.inputs] == ["newChunk", "gain"]
    for _ in range(2):
        fresh = copy.deepcopy(quantized)
        for index, sample in enumerate(samples):
            expected, actual = fresh(*sample), artifact(*sample)
            assert snr(expected["y"], actual["y"]) > 45
            assert actual["calls"] == 2 * (6 + index)
        artifact.reset()


def limits_and_types_of_codes():
    def roundings(m, x):
        narrow = decomposed.quantize_per_channel(x, m.steps, m.zeros, 1, -20, 30, torch.int8)
        return (
            rounded(x, 0.1, 1, -8, 7),
            rounded(x, 0.01, 9, 0, 127, torch.uint8),
            rounded(x, 2**-14, 0, -32767, 32767, torch.int16),
            rounded(x, 2**-14, 7, -(2**31), 2**31 - 1, torch.int32),
            rounded(rounded(x, 0.2, 0), 0.031, 5),
            narrow,
            by_channel(narrow, m.steps, m.zeros, 1),
        )

    model = Lambda(
        roundings, steps=scales(8) * 10, zeros=codes(8, low=-9, high=9, dtype=torch.int32)
    )
    return model, torch.randn(50, 8), 80


def weights_that_no_integer_kernel_takes():
    def layers(m, x):
        x = rounded(x)
        rows, steps = x.flatten(1)[:, :16], m.steps[:8]
        bias = decomposed.dequantize_per_tensor(m.bias, 0.01, 0, -999, 999, torch.int32)
        groups = decomposed.dequantize_per_channel_group(
            m.nibbles, m.group_steps, m.group_zeros, 0, 15, torch.uint8, 4, torch.float32
        )
        results = (
            m.floats(x),
            functional.conv2d(x, by_channel(m.kernel, steps, m.zeros)),
            functional.conv2d(x, by_channel(m.kernel, steps), bias),
            functional.linear(rows, by_channel(m.matrix, m.steps, axis=1)),
            rows @ by_channel(m.matrix, m.steps, axis=0),
            rows @ by_channel(m.matrix, m.steps, axis=1),
            functional.linear(rows, groups),
        )
        return [rounded(y, 0.0213) for y in results]

    model = Lambda(
        layers,
        floats=nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last),
        kernel=codes(8, 3, 3, 3),
        matrix=codes(16, 16),
        steps=scales(16),
        zeros=codes(8, low=-9, high=9, dtype=torch.int32),
        bias=codes(8, dtype=torch.int32),
        nibbles=codes(6, 16, low=0, high=15, dtype=torch.uint8),
        group_steps=scales(6, 4) * 20,
        group_zeros=codes(6, 4, low=0, high=15, dtype=torch.int64),
    )
    return model, torch.randn(4, 3, 8, 8), 55


def awkward_pools():
    def pools(_, x):
        x = rounded(x)
        results = (
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.avg_pool2d(x, 3, 3, 1, ceil_mode=True, count_include_pad=False),
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
            functional.max_pool2d(x, 3, 3, 1, ceil_mode=True),
            functional.adaptive_max_pool2d(x, (3, 4)),
            functional.adaptive_max_pool1d(x[0], 1),
        )
        return [rounded(y, 0.03137) for y in results]

    return Lambda(pools), torch.randn(1, 3, 8, 10), 45


def by_xnnpack():
    x = torch.randn(3, 4)
    return exported.with_quantizer(exported.AddLinearClamp(), x, exported.xnnpack()), x, 45


def test_codes_weights_pools_and_xnnpacks_quantizer(target):
    cases = (
        limits_and_types_of_codes,
        weights_that_no_integer_kernel_takes,
        awkward_pools,
        by_xnnpack,
    )
    models, inputs, decibels = zip(*(case() for case in cases), strict=True)
    agrees(SideBySide(*models), target, *inputs, decibels=list(decibels))


def test_same_bytes_twice_and_no_chatter_or_float_weights(target, tmp_path, capfd):
    x = torch.randn(2, 128)
    quantized = exported.with_quantizer(nn.Sequential(nn.Linear(128, 128)), x, exported.xnnpack())
    capfd.readouterr()
    first, second = (
        qp.compile(quantized, (x,), target=target).save(tmp_path / name)[0].read_bytes()
        for name in "ab"
    )
    assert first == second
    assert 128 * 128 < len(first) < 128 * 128 + 4000
    assert b".py" not in first
    assert capfd.readouterr() == ("", "")


def test_a_missing_operator_names_its_layer(target):
    model = Lambda(lambda m, x: m.bessel(rounded(x)), bessel=Lambda(lambda _, x: x.i0()))
    with pytest.raises(qp.QuantportError, match=r"layer 'bessel\.i0': .*i0"):
        qp.compile(model, (torch.randn(4),), target=target)
