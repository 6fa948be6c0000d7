"""Checks lowering rules against PyTorch, on graphs whose scales the test chooses."""

import math

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import quantport as qp

decomposed = torch.ops.quantized_decomposed


def rounded(x, scale, zero_point=0, dtype=torch.int8):
    """`x` after a quantize and a dequantize."""
    qparams = (scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *qparams), *qparams)


def qparams_of(x, dtype):
    """The scale and zero point that just cover `x`."""
    low, high = min(x.min().item(), 0), max(x.max().item(), 1e-6)
    if dtype == torch.int16:
        return max(-low, high) / 32767, 0, dtype
    scale = (high - low) / (256**dtype.itemsize - 1)
    return scale, torch.iinfo(dtype).min - round(low / scale), dtype


def int8_weight(weight, axis=0):
    """A function that returns `weight` as a per-channel quantizer leaves it."""
    scale = weight.detach().movedim(axis, 0).flatten(1).abs().amax(1).double() / 127
    qparams = (scale, torch.zeros(len(scale), dtype=torch.int64), axis, -127, 127, torch.int8)
    codes = decomposed.quantize_per_channel(weight.detach(), *qparams)
    return lambda: decomposed.dequantize_per_channel(codes, *qparams)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Sandwich(nn.Module):
    """Runs each function alone between a quantize of its inputs and one of its result."""

    def __init__(self, cases, dtype):
        super().__init__()
        self.functions = [function for function, _ in cases]
        self.modules_used = nn.ModuleList(f for f in self.functions if isinstance(f, nn.Module))
        self.before = [[qparams_of(x, dtype) for x in inputs] for _, inputs in cases]
        self.after = [qparams_of(f(*(x.clone() for x in inputs)), dtype) for f, inputs in cases]

    def forward(self, *inputs):
        inputs = iter(inputs)
        return tuple(
            rounded(function(*(rounded(next(inputs), *qparams) for qparams in before)), *after)
            for function, before, after in zip(self.functions, self.before, self.after, strict=True)
        )


def traced(function, inputs):
    """A graph of `function`, which compiles several times as fast as a module with Python code."""
    return make_fx(function, pre_dispatch=True)(*(x.clone() for x in inputs))


def draw(*shape):
    """Values of an arbitrary range, so that scales and zero points vary."""
    return (torch.randn(shape) + 2 * torch.randn(())) * math.exp(torch.randn(()).item())


def assert_lowered(cases, dtype=torch.int8, steps=None, target="reference"):
    """Each `(function, inputs)` lowers to integers, within `steps` of PyTorch."""
    steps = dtype.itemsize if steps is None else steps
    model = Sandwich(cases, dtype).eval()
    inputs = tuple(x for _, case_inputs in cases for x in case_inputs)
    artifact = qp.compile(traced(model, inputs), inputs, target=target, integer_only=True)
    for gain in (1, 0.3, -1.5):  # the last one saturates
        scaled = [x * gain for x in inputs]
        pairs = zip(model(*scaled), artifact(*scaled), model.after, strict=True)
        for index, (expected, actual, (scale, *_)) in enumerate(pairs):
            assert actual.shape == expected.shape, f"case {index}"
            errors = ((actual - expected) / scale).round()
            assert errors.abs().max() <= steps, f"case {index}: {errors.abs().max()} steps"
    return artifact
