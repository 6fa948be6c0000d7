"""Arithmetic on integer tensors, such as a counter or a position in a ring. It is exact."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from quantport import ir
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.casts import grid_of, wrapped
from quantport.lowering.grid import WHOLE
from quantport.lowering.values import Constant, Quantized, Value, as_value

aten = torch.ops.aten
WIDE = (torch.int32, torch.int64)
INTEGERS = (*WIDE, torch.int16, torch.int8, torch.uint8, torch.bool)


def _below(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    return 0 - ((x - y) >> 31)


def _divided(x: ir.Expr, divisor: int) -> tuple[ir.Expr, ir.Expr]:
    """As `divmod`. The nearest quotient is at most one too large."""
    shift = 30 + (divisor - 1).bit_length()
    nearest = x.mul_shift(round(2**shift / divisor), shift)
    rest = x - nearest * divisor
    excess = rest >> 31
    return nearest + excess, rest - excess * divisor


_ARITHMETIC: dict[Any, Callable[[ir.Expr, ir.Expr], ir.Expr]] = {
    aten.add: lambda x, y: x + y,
    aten.sub: lambda x, y: x - y,
    aten.rsub: lambda x, y: y - x,
    aten.mul: lambda x, y: x * y,
    aten.lt: _below,
    aten.gt: lambda x, y: _below(y, x),
    aten.ge: lambda x, y: 1 - _below(x, y),
    aten.le: lambda x, y: 1 - _below(y, x),
    aten.ne: lambda x, y: _below(x, y) + _below(y, x),
    aten.eq: lambda x, y: 1 - _below(x, y) - _below(y, x),
}
# These take the place of arithmetic where every operand is boolean.
_LOGIC: dict[Any, Callable[..., ir.Expr]] = {
    **dict.fromkeys((aten.bitwise_and, aten.logical_and), ir.Expr.minimum),
    **dict.fromkeys((aten.bitwise_or, aten.logical_or, aten.add), ir.Expr.maximum),
    **dict.fromkeys((aten.bitwise_xor, aten.logical_xor), _ARITHMETIC[aten.ne]),
    **dict.fromkeys((aten.bitwise_not, aten.logical_not), lambda x: 1 - x),
}
_DIVISIONS = (aten.floor_divide, aten.remainder)  # in the order of `divmod`


def count(b: Builder, values: dict[fx.Node, Any], types: Container[torch.dtype]) -> Value | None:
    """The call in int32, if it is arithmetic on integer tensors of these types alone."""
    operator, given = getattr(b.node.target, "overloadpacket", None), b.node.args
    dtypes = [_dtype(argument) for argument in given]
    if b.node.kwargs or not all(dtype in types for dtype in dtypes):
        return None
    operands = Operands()

    def read(argument: Any) -> ir.Expr:
        x = as_value(b, fx.map_arg(argument, values.__getitem__))
        if isinstance(x, Constant):
            return operands.constant(x.array, ir.INT32)
        return operands.read(x.quantize(WHOLE))

    if operator in _LOGIC and set(dtypes) == {torch.bool}:
        body = _LOGIC[operator](*map(read, given))
    elif operator in _ARITHMETIC and len(given) == 2:
        body = _ARITHMETIC[operator](*map(read, given))
    elif operator in _DIVISIONS and isinstance(given[1], int) and given[1] > 0:
        body = _divided(read(given[0]), given[1])[_DIVISIONS.index(operator)]
    else:
        return None
    dtype = b.node.meta["val"].dtype
    return Quantized(b, b.reshape(operands.map(b, wrapped(body, dtype)), b.shape), grid_of(dtype))


def _dtype(x: Any) -> torch.dtype | None:
    if isinstance(x, fx.Node):
        return getattr(x.meta["val"], "dtype", None)
    if isinstance(x, bool):
        return torch.bool
    return torch.int32 if isinstance(x, int) and abs(x) < 2**30 else None
