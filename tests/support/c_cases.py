"""Cases that the kernels of every instruction set are tested on."""

import numpy as np

from quantport.ir import FLOAT32, INT8, INT16, INT32, UINT8, literal, operand

DTYPES = (INT8, UINT8, INT16, INT32, FLOAT32)


def variety(net):
    """Options of `Layers.conv` that lead to each way of summing and of finishing."""
    return net.pick(
        {},
        {},
        {"clamp": True},
        {"weights": (-128, 127)},
        {"bias": 2**24},
        {"dtype": net.pick(INT8, UINT8, INT16), "clamp": net.pick(True, False), "gain": 0.2},
        {"gain": net.pick(1e-4, 1e-7, 300)},
        {"rescaled": False},
        {"dtype": INT32, "gain": 0.1},
        {"per_tensor": True},
        {"weights": (-8, 7), "gain": 0.3, "bias": net.pick(100, 2**29)},
        {"weights": net.pick((-8, 7), (-127, 127)), "bias": 0, "zero_point": 0, "rescaled": False},
        {"bias": 0, "zero_point": 0},
    )


def integer_expressions(net):
    """With the type and range of each operand."""
    a, b, byte, half = operand(0, INT32), operand(1, INT32), operand(0, INT8), operand(0, INT16)
    any_, small, amount = (INT32, None), (INT32, (-40000, 40000)), (INT32, (0, 31))
    curve = np.cumsum(net.values(513, INT16, (-60, 60))).astype(np.int16)
    yield (a + b) * 3 - (5 - b) + a * b, small, small
    yield (a - (2**31 - 50000)) + (2**31 - 1) - b, small, (INT32, (0, 9))
    yield literal(-(2**31), INT32) - a, (INT32, (-9, 0))
    yield a.minimum(b).maximum(-7), any_, any_
    yield byte.maximum(3).minimum(100), (INT8, None)
    yield a << b, small, (INT32, (0, 15))
    yield a << 31, (INT32, (-1, 0))
    yield (byte.cast(INT32) + 1) << 20, (INT8, None)
    yield a >> b, any_, amount
    yield a.round_shift(b), any_, amount
    for shift in (0, 1, 31):
        yield a.round_shift(shift) >> (31 - shift) // 2, any_
        yield half.cast(INT32).round_shift(shift), (INT16, None)
    for shift in (32, 33, 62):
        yield a.mul_shift(b, shift), any_, any_
    yield a.mul_shift(b, 1), small, small
    yield (a >> b).leading_zeros(), any_, amount
    yield a.cast(UINT8), (INT32, (0, 255))
    yield half.interpolate(curve), (INT16, None)
    for dtype in DTYPES:
        yield byte.lookup(net.values(256, dtype)), (INT8, None)
