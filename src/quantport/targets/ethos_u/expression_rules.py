"""Spells expressions in the patterns that Vela turns into single NPU operations."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from quantport import ir
from quantport.targets.tosa.rescaling import unit
from quantport.targets.tosa.rewriter import Ranges

# An Ethos-U55 adds with one free factor, if the other operand's is exactly this.
FIXED_FACTOR = {ir.INT8: 2**19, ir.INT16: 2**14}


def lookup_by_bytes(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """A table holds bytes, so each byte of a wider entry gets its own."""
    if expr.kind != "lookup" or expr.dtype.itemsize == 1:
        return None
    (index,), table = expr.args, expr.detail.astype(np.int64)
    low_bytes = []
    while table.min() < -128 or table.max() > 127:
        low_bytes.append((table % 256 - 128).astype(ir.INT8))
        table = table >> 8
    total = index.lookup(table.astype(ir.INT8)).cast(ir.INT32)
    for byte in reversed(low_bytes):
        total = total * 256 + index.lookup(byte).rescale(unit(ir.INT32), -128)
    return total.cast(expr.dtype)


def _widened(expr: ir.Expr) -> np.dtype | None:
    """The type of the codes that `expr` brings to int32, if that is what it does."""
    if expr.kind in ("cast", "rescale") and expr.args[0].dtype in FIXED_FACTOR:
        return expr.args[0].dtype
    return None


def widen_by_rescale(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """Vela merges two RESCALEs into the operator that reads them, but no CAST."""
    if expr.kind not in ("add", "sub", "mul") or all(arg.kind != "cast" for arg in expr.args):
        return None
    left, right = map(_widened, expr.args)
    if left is None or right is None or left != right:
        return None
    args = (x.args[0].rescale(unit(ir.INT32)) if x.kind == "cast" else x for x in expr.args)
    return replace(expr, args=tuple(args))


def _factor(rescale: ir.Rescale) -> Fraction:
    return Fraction(int(rescale.multiplier), 2 ** int(rescale.shift))


def _with_factor(expr: ir.Expr, factor: Fraction) -> ir.Expr | None:
    """The same rescale by another factor, if that one can be written exactly."""
    zero_point, rescale = expr.detail
    nearest = ir.Rescale.by(float(factor), ir.INT32)
    rescale = replace(rescale, multiplier=nearest.multiplier, shift=nearest.shift)
    return expr.args[0].rescale(rescale, zero_point) if _factor(rescale) == factor else None


def single_addition(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """rescale(p * a + q * b, f) = rescale(k * p * a + k * q * b, f / k), for whole factors.

    On an Ethos-U55 that is one operation if both factors are 1, or the larger is the fixed one.
    """
    total = expr.args[0] if expr.kind == "rescale" else expr
    if total is expr or total.kind not in ("add", "sub") or expr.dtype == ir.INT32:
        return None
    if any(term.kind != "rescale" for term in total.args):
        return None
    left, right = map(_widened, total.args)
    factors = [_factor(term.detail[1]) for term in total.args]
    if left is None or right is None or left != right or not all(factors):
        return None
    wanted = 1 if factors[0] == factors[1] else FIXED_FACTOR[left]
    gain = wanted / max(factors)
    if gain == 1 or not all(map(_is_whole, total.args)):
        return None
    terms = [
        _with_factor(*pair) for pair in zip(total.args, (f * gain for f in factors), strict=True)
    ]
    if terms[0] and terms[1] and all(map(_is_whole, filter(None, terms))):
        moved = replace(expr, args=(replace(total, args=(terms[0], terms[1])),))
        if result := _with_factor(moved, _factor(expr.detail[1]) / gain):
            return result
    if max(factors) >= 2**15:
        return None
    # Vela 5.1 merges two small unequal factors too, but then programs only the smaller.
    first, second = total.args
    product = first.args[0].rescale(unit(ir.INT32), first.detail[0]) * int(factors[0])
    return replace(expr, args=(replace(total, args=(product, second)),))


def _is_whole(term: ir.Expr) -> bool:
    """Whether a rescale of codes neither rounds nor saturates."""
    rescale = term.detail[1]
    factor, room = _factor(rescale), 2 ** (31 - 8 * term.args[0].dtype.itemsize)
    unclamped = (rescale.low, rescale.high) == ir.limits(ir.INT32)
    return factor.denominator == 1 and factor <= room and unclamped


U85_RULES = (lookup_by_bytes, widen_by_rescale)
U55_RULES = (*U85_RULES, single_addition)
