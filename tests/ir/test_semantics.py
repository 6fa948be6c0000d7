"""The NumPy semantics, against values worked out by other means."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from quantport import ir

random = np.random.default_rng(0)


def test_rescale_rounds_once_with_halves_up():
    rescale = ir.Rescale.by(0.25, ir.INT8, zero_point=3, bounds=(-10, 100))
    values = np.array([-1000, -7, -6, -2, 1, 2, 6, 1000])
    assert rescale.apply(values).tolist() == [-10, 1, 2, 3, 3, 4, 5, 100]


@pytest.mark.parametrize("wide", [False, True])
def test_rescale_is_within_a_step_for_any_accumulator(wide):
    factors = 2.0 ** random.uniform(-34, -3, 200)
    rescale = ir.Rescale.by(factors, ir.INT16, wide=wide)
    limit = np.minimum(32000 / factors, 2**46 if wide else 2**31 - 1)
    sums = (random.uniform(-1, 1, 200) * limit).astype(np.int64)
    exact = [
        floor(int(s) * Fraction(f) + Fraction(1, 2)) for s, f in zip(sums, factors, strict=True)
    ]
    assert np.abs(rescale.apply(sums) - exact).max() <= 1
    assert wide or len(set(rescale.shift)) == 1


def test_convolution_equals_pytorch_in_float64():
    x = random.integers(-128, 128, (2, 9, 8, 6), np.int8)
    weight, bias = random.integers(-128, 128, (9, 3, 2, 2), np.int8), random.integers(-999, 999, 9)
    window = ir.Window((3, 2), (2, 1), (1, 3), ((1, 2), (0, 3)))
    actual = ir.Conv(weight, bias, window, groups=3, zero_point=-7).evaluate(x)

    images, filters = (torch.tensor(a).double().permute(0, 3, 1, 2) for a in (x, weight))
    padded = F.pad(images + 7, (0, 3, 1, 2))
    expected = F.conv2d(padded, filters, torch.tensor(bias).double(), (2, 1), 0, (1, 3), 3)
    assert np.array_equal(actual, expected.permute(0, 2, 3, 1))


def test_overflow_is_an_error_not_a_wrong_number():
    x = ir.operand(0, ir.INT32)
    with pytest.raises(ir.InvalidGraph, match="mul overflows int32"):
        (x * x).evaluate([np.array([50_000], np.int32)])


def test_scan_and_state():
    """Running sums from the back, which start from the last call's total."""
    total, row = ir.Tensor((2,), ir.INT32), ir.Tensor((2,), ir.INT32)
    body = ir.Graph([ir.Port(total), ir.Port(row)])
    added = body.add(ir.Map(ir.operand(0, ir.INT32) + ir.operand(1, ir.INT32)), total, row).output
    body.outputs = [ir.Port(added), ir.Port(added)]
    rows, memory = ir.Tensor((3, 2), ir.INT32), ir.Tensor((2,), ir.INT32)
    graph = ir.Graph([ir.Port(rows)])
    last, sums = graph.add(ir.Scan(body, carried=1, reverse=True), memory, rows).outputs
    graph.outputs, graph.states = [ir.Port(sums)], [ir.State(memory, last, np.zeros(2, np.int32))]
    ir.verify(graph)

    interpreter, data = ir.Interpreter(graph), [np.arange(6, dtype=np.int32).reshape(3, 2)]
    assert interpreter.run(data)[0].tolist() == [[6, 9], [6, 8], [4, 5]]
    assert interpreter.run(data)[0].tolist() == [[12, 18], [12, 17], [10, 14]]
    interpreter.reset()
    assert interpreter.run(data)[0].tolist() == [[6, 9], [6, 8], [4, 5]]
