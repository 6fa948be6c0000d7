"""Schemes, overrides, and the scales that calibration chooses."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import quantport as qp
from support.quantized import Lambda, calls, integers, snr


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mlp():
    hidden = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), hidden, nn.Linear(16, 4)).eval()


def widths(module):
    return [node.args[5].itemsize * 8 for node in calls(module, "quantize_per_tensor")]


def weight_limits(module):
    return [int(integers(module, node.args[1])[0].abs().max()) for node in calls(module, "linear")]


@pytest.mark.parametrize(
    ("scheme", "bits", "limit", "quality"),
    [("a8w8", 8, 127, 35), ("a16w8", 16, 127, 45), ("a8w4", 8, 7, 20)],
)
def test_schemes(scheme, bits, limit, quality):
    model, x = mlp(), torch.randn(64, 8)
    quantized = qp.quantize(model, x, scheme)
    assert widths(quantized) == [bits] * 4
    assert weight_limits(quantized) == [limit] * 3
    assert any(node.args[2] for node in calls(quantized, "quantize_per_tensor")) == (bits == 8)
    for linear in calls(quantized, "linear"):
        (_, weight_scale), (bias, bias_scale) = (integers(quantized, n) for n in linear.args[1:])
        assert bias.dtype == torch.int32
        assert torch.allclose(bias_scale, linear.args[0].args[1] * weight_scale, atol=0)
    assert snr(model(x), quantized(x)) > quality


@pytest.mark.parametrize(
    ("scheme", "overrides", "bits", "limits"),
    [
        ("a8w8", {"2": "a16w8"}, [8, 16, 16, 8], [127] * 3),
        ("a8w8", {"2.0": "a16w8"}, [8, 16, 16, 8], [127] * 3),
        ("a16w8", {"0": "a8w8"}, [8, 8, 16, 16], [127] * 3),
        ("a8w8", {nn.Linear: "a8w4", "3": "a16w8"}, [8, 8, 16, 16], [7, 7, 127]),
    ],
)
def test_overrides(scheme, overrides, bits, limits):
    model, x = mlp(), torch.randn(64, 8)
    quantized = qp.quantize(model, x, scheme, overrides=overrides)
    assert (widths(quantized), weight_limits(quantized)) == (bits, limits)
    assert snr(model(x), quantized(x)) > 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int8"}, "a8w8, a16w8"),
        ({"ranges": "mse"}, "least-error"),
        ({"overrides": {"2.0.": "a16w8"}}, "did you mean '2.0'"),
        ({"overrides": {nn.ReLU(): "a16w8"}}, "name or class"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qp.QuantportError, match=message):
        qp.quantize(mlp(), torch.randn(4, 8), **options)


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8", "a8w4"])
def test_faint_and_dead_channels_keep_their_bias(scheme):
    model, x = nn.Linear(8, 4), torch.randn(32, 8) * 1e-3
    with torch.no_grad():
        model.weight[0] *= 1e-9
        model.weight[1:3] = 0
        model.bias.copy_(torch.tensor([90.0, -70.0, 0.0, 50.0]))
    quantized = qp.quantize(model, x, scheme)
    assert torch.allclose(quantized(x), model(x), atol=0.4)


def test_the_worst_input_cannot_overflow_the_accumulator():
    model = nn.Linear(70_000, 2)
    nn.init.constant_(model.weight, 1e-4)
    nn.init.constant_(model.bias, 3)
    x = torch.rand(2, 70_000)
    quantized = qp.quantize(model, x)
    weight, bias = (integers(quantized, n)[0] for n in calls(quantized, "linear")[0].args[1:])
    assert (255 * weight.long().abs().sum(1) + bias.abs()).max() < 2**31
    assert snr(model(x), quantized(x)) > 35


def test_a_layer_that_runs_twice_has_one_weight_and_a_bias_for_each_input():
    model = Lambda(lambda m, x: m.fc(m.fc(x) * 100), fc=nn.Linear(8, 8))
    quantized = qp.quantize(model, torch.randn(32, 8))
    stored = [x.dtype for x in quantized.state_dict().values()]
    assert (stored.count(torch.int8), stored.count(torch.int32)) == (1, 2)


def test_an_activation_that_is_always_zero():
    model = Lambda(lambda m, x: m.fc((x - 100).relu()), fc=nn.Linear(8, 8))
    x = torch.randn(4, 8)
    assert snr(model(x), qp.quantize(model, x)(x)) > 35


@pytest.mark.parametrize("ranges", ["percentile", "least-error"])
def test_clipping_beats_min_max_on_heavy_tails(ranges):
    model, x = nn.Linear(64, 1), torch.randn(4096, 64)
    x[0, 0] = 40

    def input_scale(method, data):
        return calls(qp.quantize(model, data, ranges=method), "quantize_per_tensor")[0].args[1]

    def error(scale):
        low = x.min() if ranges == "least-error" else -4
        clipped = (x / scale).round().mul(scale).clamp(low, low + 255 * scale)
        return (
            (clipped - x).square().sum() if ranges == "least-error" else (clipped - x).abs().sum()
        )

    widest, chosen = input_scale("min-max", x), input_scale(ranges, x)
    assert widest == pytest.approx(float(x.max() - x.min()) / 255)
    assert error(chosen) < 0.95 * error(widest)
    assert chosen == input_scale(ranges, x.flip(0))


def test_training_rounds_as_the_converted_model_does():
    model, x = nn.Sequential(mlp(), nn.Dropout(), nn.Linear(4, 4)).train(), torch.randn(64, 8)
    prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), qp.Quantizer("a8w4"))
    prepared(x).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in prepared.parameters())
    prepared = move_exported_model_to_eval(copy.deepcopy(prepared))
    prepared(x)
    simulated = prepared.apply(disable_observer)(x)
    assert snr(model.eval()(x), simulated) < 35 < snr(simulated, convert_pt2e(prepared)(x))
