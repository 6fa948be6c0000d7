"""Arithmetic on integer tensors, such as a counter or a position in a ring. It is exact."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from quantport import ir
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.grid import Grid
from quantport.lowering.values import Constant, Quantized, Value, as_value

aten = torch.ops.aten
_WHOLE, _TRUTH = Grid.spanning(*ir.limits(ir.INT32)), Grid.spanning(0, 1)


def _below(x: ir.Expr, y: ir.Expr) -> ir.Expr:
    return 0 - ((x - y) >> 31)


def _divided(x: ir.Expr, divisor: int) -> tuple[ir.Expr, ir.Expr]:
    """As `divmod`. The nearest quotient is at most one too large."""
    shift = 30 + (divisor - 1).bit_length()
    nearest = x.mul_shift(round(2**shift / divisor), shift)
    rest = x - nearest * divisor
    excess = rest >> 31
    return nearest + excess, rest - excess * divisor


_BINARY: dict[Any, Callable[[ir.Expr, ir.Expr], ir.Expr]] = {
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
_DIVISIONS = (aten.floor_divide, aten.remainder)  # in the order of `divmod`


def count(b: Builder, values: dict[fx.Node, Any]) -> Value | None:
    """The call in int32, if it is arithmetic on int32 or int64 tensors alone."""
    operator = getattr(b.node.target, "overloadpacket", None)
    if len(b.node.args) != 2 or b.node.kwargs or not all(map(_is_whole, b.node.args)):
        return None
    left, right = b.node.args
    operands = Operands()

    def read(argument: Any) -> ir.Expr:
        x = as_value(b, fx.map_arg(argument, values.__getitem__))
        if isinstance(x, Constant):
            return operands.constant(x.array, ir.INT32)
        return operands.read(x.quantize(_WHOLE))

    if operator in _BINARY:
        body = _BINARY[operator](read(left), read(right))
    elif operator in _DIVISIONS and isinstance(right, int) and right > 0:
        body = _divided(read(left), right)[_DIVISIONS.index(operator)]
    else:
        return None
    grid = _TRUTH if b.node.meta["val"].dtype == torch.bool else _WHOLE
    return Quantized(b, b.reshape(operands.map(b, body.cast(grid.dtype)), b.shape), grid)


def _is_whole(x: Any) -> bool:
    if isinstance(x, fx.Node):
        return getattr(x.meta["val"], "dtype", None) in (torch.int32, torch.int64)
    return isinstance(x, int) and abs(x) < 2**30
