"""The IR requantizes any int32. TOSA's RESCALE takes only inputs below 2**(shift - 1)."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from quantport import ir
from quantport.ir.rescale import round_shift

LEAST, MOST = ir.limits(ir.INT32)


def unit(dtype: np.dtype, zero_point: int = 0) -> ir.Rescale:
    return ir.Rescale.by(1, dtype, zero_point)


def unscaled(rescale: ir.Rescale) -> ir.Rescale:
    """What is left after the multiplication: the zero point, the clamp and the type."""
    return replace(unit(rescale.dtype, rescale.zero_point), low=rescale.low, high=rescale.high)


def takes(rescale: ir.Rescale, reach: int) -> bool:
    """Whether a 32-bit RESCALE is defined for every input from `-1 - reach` to `reach`."""
    return reach < 2 ** (int(rescale.shift.min()) - 1)


def gives(rescale: ir.Rescale) -> bool:
    """Whether RESCALE has this type of result."""
    return rescale.dtype == ir.INT8 or (rescale.dtype != ir.UINT8 and rescale.zero_point == 0)


def multiplied(
    x: ir.Expr, rescale: ir.Rescale, reach: int, constant: Callable[[np.ndarray], ir.Expr]
) -> ir.Expr:
    """An int32 times the factors of `rescale`, with MUL. `constant` makes an array an operand."""
    multiplier, shift = rescale.multiplier, rescale.shift
    # The furthest inputs whose products fit. Python's integers hold the 93 bits that this takes.
    one, divisor = (np.ravel(part).astype(object) for part in (1 << shift, multiplier.clip(1)))
    ends = -((one // 2 - LEAST * one) // divisor), ((MOST + 1) * one - one // 2 - 1) // divisor
    low, high = (end.clip(LEAST, MOST).astype(np.int64).reshape(shift.shape) for end in ends)
    may_overflow = min(reach, MOST) > high.min()

    held = x.maximum(constant(low)).minimum(constant(high)) if may_overflow else x
    products = (  # a MUL has one shift
        held.mul_shift(constant(multiplier * (shift == amount)), amount)
        for amount in np.unique(shift).tolist()
    )
    result = reduce(add, products)
    if may_overflow and rescale.dtype == ir.INT32:  # a narrower result saturates as it is
        beyond = (x - held).maximum(-1).minimum(1)
        result += beyond.maximum(0) * constant(_gap(high, rescale, MOST))
        result += beyond.minimum(0) * constant(_gap(low, rescale, LEAST))
    return result


def _gap(x: np.ndarray, rescale: ir.Rescale, limit: int) -> np.ndarray:
    return np.abs(limit - round_shift(x * rescale.multiplier, rescale.shift)).clip(0, MOST)
