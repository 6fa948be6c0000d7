"""Sums of two tensors, on every pair of bytes."""

import pytest
import torch

import quantport as qp
from support.lowering import rounded, traced

CODES = torch.arange(-128.0, 128)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_sums_round_as_the_exact_sum_does_but_near_a_half(dtype):
    """The last scales nearly cancel, so there the factors must not be nudged at all."""
    scales = [(0.031, 0.017, 0.04), (0.02, 0.02, 0.033), (0.001, -0.5, 0.49), (9.0, -8.99, 0.002)]
    x, y = CODES[:, None], CODES[None, :]
    if dtype == torch.int16:
        x, y = x * 255, y * 255

    def sums(a, b):
        a, b = rounded(a, 1.0, 0, dtype), rounded(b, 1.0, 0, dtype)
        return tuple(rounded(a * p + b * q, step, 0, dtype) for p, q, step in scales)

    results = qp.compile(traced(sums, (x, y)), (x, y), target="reference", integer_only=True)(x, y)
    limits = torch.iinfo(dtype)
    for actual, (p, q, step) in zip(results, scales, strict=True):
        p, q = torch.tensor([p, q]).double()
        exact = ((x.double() * p + y.double() * q) / step).clamp(limits.min, limits.max)
        slack = 1 / 8 if step > 0.01 or dtype == torch.int8 else 1
        assert ((actual / step).round() - exact).abs().max() <= 0.5 + slack


class Residual(torch.nn.Module):
    def forward(self, x, y):
        return (x + y).relu()


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_a_sum_whose_relu_never_fired_stays_in_integers(scheme):
    x, y = -torch.rand(8, 50) - 1, -torch.rand(8, 50) * 3
    quantized = qp.quantize(Residual().eval(), [(x, y)], scheme)
    artifact = qp.compile(quantized, (x, y), target="reference", integer_only=True)
    assert torch.equal(artifact(x, y), quantized(x, y))
