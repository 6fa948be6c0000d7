"""Casts, and exact arithmetic on integer tensors such as a counter or a position in a ring."""

import operator
from collections.abc import Sequence

import numpy as np

from quantport import ir
from quantport.ir.builder import Body
from quantport.lowering import floats
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.qparams import BOOLEAN, INTEGER, QParams
from quantport.lowering.values import Constant, Floats, Quantized, Value, as_value


def _less(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    return 0 - ((x - y) >> 31)


def divided(x: ir.Expr, divisor: int) -> tuple[ir.Expr, ir.Expr]:
    """As `divmod`, by a positive constant. The nearest quotient is at most one too large."""
    shift = 30 + (divisor - 1).bit_length()
    nearest = x.mul_shift(round(2**shift / divisor), shift)
    rest = x - nearest * divisor
    excess = rest >> 31
    return nearest + excess, rest - excess * divisor


ARITHMETIC: dict[str, Body] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
    "mul": operator.mul,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "ge": lambda x, y: 1 - _less(x, y),
    "le": lambda x, y: 1 - _less(y, x),
    "ne": lambda x, y: _less(x, y) + _less(y, x),
    "eq": lambda x, y: 1 - _less(x, y) - _less(y, x),
}
# These take the place of arithmetic where every operand is boolean.
LOGIC: dict[str, Body] = {
    "and": ir.Expr.minimum,
    "or": ir.Expr.maximum,
    "add": ir.Expr.maximum,
    "xor": ARITHMETIC["ne"],
    "not": lambda x: 1 - x,
}


def compute(
    b: LayerBuilder, body: Body, inputs: Sequence[Value | int], dtype: np.dtype
) -> Quantized:
    """`body` of the inputs as int32, with a result of the integer or boolean type `dtype`."""
    operands = ir.Operands()

    def read(x: Value) -> ir.Expr:
        if isinstance(x, Constant):
            return operands.constant(x.array, ir.INT32)
        return operands.read(x.quantize(INTEGER))

    result = _wrapped(body(*(read(as_value(b, x)) for x in inputs)), dtype)
    return Quantized(b, b.result(operands.map(b, result)), _qparams_of(dtype))


def cast(b: LayerBuilder, x: Value, before: np.dtype, after: np.dtype) -> Value:
    """From one type to another as in C: a float is truncated, and a narrow integer wraps."""
    if before == after or before.kind == "b" or after.kind == "f":
        return x
    if after.kind == "b":
        return Floats(b, b.map(floats.nonzero, x.floats()))
    if before.kind == "f":
        return Floats(b, b.map(floats.truncate, x.floats()))
    if after.itemsize >= 4:
        return x
    codes = b.map(lambda number: _wrapped(number, after), x.quantize(INTEGER))
    return Quantized(b, codes, _qparams_of(after))


def _qparams_of(dtype: np.dtype) -> QParams:
    if dtype.kind == "b":
        return BOOLEAN
    return INTEGER if dtype.itemsize >= 4 else QParams.spanning(*ir.limits(dtype))


def _wrapped(number: ir.Expr, dtype: np.dtype) -> ir.Expr:
    """An int32 as a code of `_qparams_of(dtype)`. What a narrow type cannot hold wraps around."""
    qparams, bits = _qparams_of(dtype), 8 * dtype.itemsize
    if qparams in (BOOLEAN, INTEGER):
        return number.cast(qparams.dtype)
    above_lowest = number - ir.limits(dtype)[0]
    return (above_lowest - ((above_lowest >> bits) << bits) + qparams.low).cast(qparams.dtype)
