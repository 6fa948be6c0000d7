"""Spells expressions in the patterns that Vela turns into single NPU operations."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from quantport import ir
from quantport.ir.ranges import Ranges
from quantport.targets.tosa.expression_rules import LEGALIZATIONS, SIMPLIFICATIONS
from quantport.targets.tosa.rescaling import unit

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


def _codes(binary: ir.Expr) -> np.dtype:
    return binary.args[0].args[0].dtype


def _widens_like_codes(binary: ir.Expr) -> bool:
    """Whether both arguments bring int8 codes to int32, or both int16 ones."""
    if any(arg.kind not in ("cast", "rescale") for arg in binary.args):
        return False
    return _codes(binary) in FIXED_FACTOR and _codes(binary) == binary.args[1].args[0].dtype


def widen_by_rescale(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """Vela merges two RESCALEs into the operator that reads them, but no CAST."""
    if expr.kind not in ("add", "sub", "mul") or not _widens_like_codes(expr):
        return None
    args = tuple(x.args[0].rescale(unit(ir.INT32)) if x.kind == "cast" else x for x in expr.args)
    return None if args == expr.args else replace(expr, args=args)


def _factor(rescale: ir.Rescale) -> Fraction:
    return Fraction(int(rescale.multiplier), 2 ** int(rescale.shift))


def _with_factor(expr: ir.Expr, factor: Fraction) -> ir.Expr | None:
    """The same rescale by another factor, if that one can be written exactly."""
    zero_point, rescale = expr.detail
    nearest = ir.Rescale.by(float(factor), ir.INT32)
    rescale = replace(rescale, multiplier=nearest.multiplier, shift=nearest.shift)
    return expr.args[0].rescale(rescale, zero_point) if _factor(rescale) == factor else None


def _whole_factors(total: ir.Expr) -> list[int]:
    """`[p, q]` if the expression is exactly `p * a + q * b` or their difference, of like codes."""
    if total.kind not in ("add", "sub") or not _widens_like_codes(total):
        return []
    factors = []
    for term in total.args:
        rescale = term.detail[1] if term.kind == "rescale" else None
        if rescale is None or (rescale.low, rescale.high) != ir.limits(ir.INT32):
            return []
        factor = _factor(rescale)
        if factor.denominator > 1 or not 0 < factor <= 2**31 // 256 ** _codes(total).itemsize:
            return []
        factors.append(int(factor))
    return factors


def single_addition(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """rescale(p * a + q * b, f) = rescale(k * p * a + k * q * b, f / k), for whole factors.

    On an Ethos-U55 that is one operation if both factors are 1, or the larger is the fixed one.
    """
    if expr.kind != "rescale" or not (factors := _whole_factors(total := expr.args[0])):
        return None
    gain = Fraction(1 if factors[0] == factors[1] else FIXED_FACTOR[_codes(total)], max(factors))
    if gain == 1 or (gain * min(factors)).denominator > 1:
        return None
    terms = map(_with_factor, total.args, (gain * factor for factor in factors))
    moved = replace(expr, args=(replace(total, args=tuple(filter(None, terms))),))
    return _with_factor(moved, _factor(expr.detail[1]) / gain)


def separate_product(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """Vela 5.1 also merges two small, unequal factors into an addition, but then selects the
    hardware's mode for a fixed factor. A product of its own keeps one of them out."""
    factors = _whole_factors(expr)
    if len(set(factors)) < 2 or max(factors) >= 2**15 or max(factors) == FIXED_FACTOR[_codes(expr)]:
        return None
    first, second = expr.args
    product = first.args[0].rescale(unit(ir.INT32), first.detail[0]) * factors[0]
    return replace(expr, args=(product, second))


def narrow_by_rescale(expr: ir.Expr, _: Ranges) -> ir.Expr | None:
    """An Ethos-U55 has no CAST down from int32."""
    if expr.kind != "cast" or expr.args[0].dtype != ir.INT32:
        return None
    return expr.args[0].rescale(unit(expr.dtype))


def shift_by_rounding(expr: ir.Expr, ranges: Ranges) -> ir.Expr | None:
    """An Ethos-U55 always rounds a right shift, so take off the half that it adds."""
    if expr.kind != "shift_right":
        return None
    x, amount = expr.args
    if amount.kind == "literal":
        half = ir.literal(1 << amount.detail >> 1, ir.INT32)
    else:
        half = amount.minimum(1) << (amount - 1).maximum(0)
    if ranges.exact(x - half).low >= -(2**31):
        return (x - half).round_shift(amount)
    # That would overflow, so mirror the negative numbers: x >> n = -1 - ((-1 - x) >> n).
    above, mirrored = x.maximum(0), -1 - x.minimum(0)
    return (above - half).round_shift(amount) + (-1 - (mirrored - half).round_shift(amount))


# Each sweep goes over the whole expression before the next one starts.
U85_SWEEPS = (SIMPLIFICATIONS, (lookup_by_bytes, widen_by_rescale, single_addition), LEGALIZATIONS)
U55_SWEEPS = (*U85_SWEEPS, (separate_product, narrow_by_rescale, shift_by_rounding))
