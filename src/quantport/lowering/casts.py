"""PyTorch's conversions from one type to another."""

import torch

from quantport import ir
from quantport.lowering import floats
from quantport.lowering.builder import Builder
from quantport.lowering.functions import magnitude
from quantport.lowering.grid import TRUTH, WHOLE, Grid
from quantport.lowering.values import Floats, Quantized, Value


def cast(b: Builder, x: Value, operand: int = 0) -> Value:
    """`x`, which is that operand of the call, in the type of the call's result."""
    before, after = (node.meta["val"].dtype for node in (b.node.all_input_nodes[operand], b.node))
    if before in (after, torch.bool) or after.is_floating_point:
        return x
    if after == torch.bool:
        return Floats(b, b.map(lambda real: floats.positive(magnitude(real)), x.floats()))
    if before.is_floating_point:
        return Floats(b, b.map(floats.truncate, x.floats()))
    if after.itemsize >= 4:
        return x
    return Quantized(b, b.map(lambda n: wrapped(n, after), x.quantize(WHOLE)), grid_of(after))


def grid_of(dtype: torch.dtype) -> Grid:
    """Of the results that are computed in an integer type."""
    if dtype == torch.bool:
        return TRUTH
    return WHOLE if dtype.itemsize >= 4 else Grid.spanning(*_limits(dtype))


def wrapped(whole: ir.Expr, dtype: torch.dtype) -> ir.Expr:
    """An int32 as a code on `grid_of(dtype)`. What a narrow type cannot hold wraps around."""
    grid, bits = grid_of(dtype), 8 * dtype.itemsize
    if grid in (TRUTH, WHOLE):
        return whole.cast(grid.dtype)
    above_lowest = whole - _limits(dtype)[0]
    return (above_lowest - ((above_lowest >> bits) << bits) + grid.low).cast(grid.dtype)


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max
