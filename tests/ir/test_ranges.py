"""Range analysis, against the values that the interpreter computes."""

from functools import reduce
from itertools import product
from operator import add

import numpy as np
import pytest

from quantport import ir
from quantport.ir.ranges import RULES, Interval, Ranges, TensorRanges

INTEGERS = (ir.INT8, ir.UINT8, ir.INT16, ir.INT32)
X, Y = ir.operand(0, ir.INT32), ir.operand(1, ir.INT32)


def random_interval(rng, dtype):
    """Of any magnitude, so that some expressions overflow and some do not."""
    ends = rng.choice([-1, 1], 2) * 2 ** rng.uniform(0, 8 * dtype.itemsize, 2)
    return Interval(*sorted(map(int, ends))).clipped(dtype)


def overflows(ranges, body):
    return [expr for expr in body.walk() if not ranges.exact(expr).fits(expr.dtype)]


def random_step(rng, a, b):
    """One more primitive, on two int32 expressions."""
    dtype, amount = INTEGERS[rng.integers(4)], b.maximum(0).minimum(int(rng.integers(32)))
    rescale = ir.Rescale.by(2 ** rng.uniform(-20, 4), dtype, int(rng.integers(100)))
    byte, half = (a.rescale(ir.Rescale.by(0.1, narrow)) for narrow in (ir.INT8, ir.INT16))
    choices = [
        a + b,
        a - b,
        a * b,
        a.minimum(b),
        a.maximum(b),
        a << amount,
        a >> amount,
        a.round_shift(amount),
        a.mul_shift(b, int(rng.integers(1, 63))),
        a.leading_zeros(),
        a.cast(dtype),
        a.bitcast().bitcast(),
        (byte.cast(ir.FLOAT32) / 3).cast(ir.INT8),
        a.rescale(rescale),
        byte.rescale(rescale, int(rng.integers(-128, 128))),
        byte.lookup(rng.integers(-999, 99, 256, np.int16)),
        half.interpolate(rng.integers(-99, 999, 513, np.int16)),
    ]
    return choices[rng.integers(len(choices))].cast(ir.INT32)


def test_random_expressions_stay_in_range_and_overflow_only_where_foretold():
    rng, kinds, overflowed = np.random.default_rng(0), set(), 0
    for _ in range(150):
        dtypes = [INTEGERS[i] for i in rng.integers(4, size=2)]
        given = [random_interval(rng, dtype) for dtype in dtypes]
        samples = [[*ends, *rng.integers(*ends, 8, endpoint=True)] for ends in given]
        data = [x.astype(dtype) for x, dtype in zip(np.meshgrid(*samples), dtypes, strict=True)]
        ranges = Ranges(given)
        pool = [ir.operand(index, dtype).cast(ir.INT32) for index, dtype in enumerate(dtypes)]
        for _ in range(5):
            expr = random_step(rng, pool[-1], pool[rng.integers(len(pool))])
            try:
                values = expr.evaluate(data)
            except ir.InvalidGraph:
                overflowed += 1
                assert set(overflows(ranges, expr)) - {x for old in pool for x in old.walk()}
                continue
            assert ranges[expr].low <= values.min() and values.max() <= ranges[expr].high
            kinds.update(inner.kind for inner in expr.walk())
            pool.append(expr)
    assert kinds == set(RULES) == set(ir.PRIMITIVES)
    assert overflowed > 20


@pytest.mark.parametrize(
    "expr",
    [
        X + Y,
        X - Y,
        X * Y,
        X.minimum(Y),
        X.maximum(Y),
        X << Y,
        X >> Y,
        X.round_shift(Y),
        X.mul_shift(Y, 3),
        X.cast(ir.INT8),
        X.rescale(ir.Rescale.by(0.3, ir.INT8, 5, (0, 20))),
    ],
    ids=lambda expr: expr.kind,
)
def test_a_monotonic_primitive_has_no_wider_a_range_than_its_values(expr):
    for given in product([Interval(-90, -7), Interval(-33, 70)], [Interval(0, 3), Interval(2, 9)]):
        values = expr.evaluate(np.meshgrid(*(range(low, high + 1) for low, high in given)))
        assert Ranges(given)[expr] == (values.min(), values.max())


def test_a_range_that_leaves_its_type_is_told_and_then_clipped():
    square = X * X
    narrow = (square >> 24).cast(ir.INT8)
    ranges = Ranges([Interval(0, 2**16)])
    assert overflows(ranges, narrow) == [square]
    assert (ranges.exact(square), ranges[square]) == ((0, 2**32), (0, 2**31 - 1))
    assert overflows(Ranges([Interval(0, 2**15)]), narrow) == []


def test_a_long_sum_needs_no_recursion():
    byte = ir.operand(0, ir.UINT8).cast(ir.INT32)
    assert Ranges()[reduce(add, [byte] * 2000)] == (0, 255 * 2000)


def test_ranges_pass_from_tensor_to_tensor():
    x = ir.Tensor((1, 1, 1, 2), ir.INT8)
    b = ir.Builder(ir.Graph([ir.Port(x)]))
    total = b.add(ir.Conv(np.array([[[[3, -2]]]], np.int8), np.array([10]), ir.Window()), x)
    offsets = ir.Tensor.constant(np.array([-1, 4], np.int32))
    y = b.map(lambda t, offset: t.maximum(0) + offset, b.reshape(total, (1,)), offsets)
    ranges = TensorRanges(b.graph)
    assert [ranges[x], ranges[total], ranges[y]] == [(-128, 127), (-650, 650), (-1, 654)]
