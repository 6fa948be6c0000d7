"""Reductions along axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.spatial import from_nhwc, to_nhwc
from quantport.lowering.values import Deferred, Floats, Value, small_integers

aten = torch.ops.aten


def reduced_axes(x: Value, dims: Sequence[int] | None) -> list[int]:
    """No axes means all of them."""
    rank = max(1, len(x.shape))
    return sorted(axis % rank for axis in dims or range(rank))


@rule(aten.mean.dim, aten.mean.default)
def mean(b: Builder, x: Value, dims: Sequence[int] | torch.dtype | None, *_: Any) -> Value:
    axes = reduced_axes(x, dims if isinstance(dims, Sequence) else None)
    return scaled_sum(b, x, axes, math.prod(b.shape) / math.prod(x.shape))


def scaled_sum(b: Builder, x: Value, axes: list[int], factor: float) -> Value:
    def in_float() -> ir.Tensor:
        return b.reshape(b.reduce("sum", axes, lambda real: real * factor, x.floats()), b.shape)

    codes = small_integers(x)
    if codes is None:
        return Floats(b, in_float())
    if math.prod(x.shape) // math.prod(b.shape) * codes.grid.reach >= 2**31:
        raise b.refusal("its sum could overflow 32 bits", "Reduce one axis at a time")

    def on_grid(grid: Grid) -> ir.Tensor:
        rescale = grid.rescale(codes.grid.scale * factor)
        if len(x.shape) == 4 and axes == [2, 3]:  # every target has a fast kernel for pooling
            window = ir.Window((x.shape[2], x.shape[3]))
            pool = ir.Pool("sum", window, codes.grid.zero_point, rescale)
            return from_nhwc(b, b.add(pool, to_nhwc(b, codes.tensor, 2)))
        total = b.reduce("sum", axes, codes.grid.steps, codes.tensor, rescale=rescale)
        return b.reshape(total, b.shape)

    return Deferred(b.shape, on_grid, in_float)
