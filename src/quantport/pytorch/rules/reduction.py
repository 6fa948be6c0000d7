"""Reductions along axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.casts import cast
from quantport.lowering.grid import WHOLE, Grid
from quantport.lowering.registry import rule
from quantport.lowering.spatial import from_nhwc, to_nhwc
from quantport.lowering.values import Deferred, Floats, Quantized, Value, moved, small_integers
from quantport.pytorch.rules.indexing import gathered

aten = torch.ops.aten


def reduced_axes(x: Value, dims: Sequence[int] | None) -> list[int]:
    """No axes means all of them."""
    rank = max(1, len(x.shape))
    return sorted(axis % rank for axis in dims or range(rank))


@rule(aten.mean.dim, aten.mean.default)
def mean(b: Builder, x: Value, dims: Sequence[int] | torch.dtype | None, *_: Any) -> Value:
    axes = reduced_axes(x, dims if isinstance(dims, Sequence) else None)
    return scaled_sum(b, x, axes, math.prod(b.shape) / math.prod(x.shape))


@rule(aten.sum.dim_IntList, aten.sum.default)
def total(b: Builder, x: Value, dims: Sequence[int] | torch.dtype | None, *_: Any) -> Value:
    axes = reduced_axes(x, dims if isinstance(dims, Sequence) else None)
    return scaled_sum(b, cast(b, x), axes, 1)


def require_summable(b: Builder, x: Quantized, count: int) -> None:
    if count * x.grid.reach >= 2**31:
        raise b.refusal("its sum could overflow 32 bits", "Reduce over fewer elements at once")


def scaled_sum(b: Builder, x: Value, axes: list[int], factor: float) -> Value:
    def in_float() -> ir.Tensor:
        return b.reshape(b.reduce("sum", axes, lambda real: real * factor, x.floats()), b.shape)

    codes = small_integers(x)
    if codes is None:
        return Floats(b, in_float())
    codes = codes.for_kernels()
    require_summable(b, codes, math.prod(x.shape) // math.prod(b.shape))

    def on_grid(grid: Grid) -> ir.Tensor:
        rescale = grid.rescale(codes.grid.scale * factor)
        if len(x.shape) == 4 and axes == [2, 3]:  # every target has a fast kernel for pooling
            window = ir.Window((x.shape[2], x.shape[3]))
            pool = ir.Pool("sum", window, codes.grid.zero_point, rescale)
            return from_nhwc(b, b.add(pool, to_nhwc(b, codes.tensor, 2)))
        total = b.reduce("sum", axes, codes.grid.steps, codes.tensor, rescale=rescale)
        return b.reshape(total, b.shape)

    return Deferred(b.shape, on_grid, in_float)


@rule(aten.cumsum.default)
def running_sum(b: Builder, x: Value, axis: int, _: Any) -> Value:
    """A pool as long as the axis, which starts before it."""
    x = cast(b, x)
    if not x.shape:
        return x
    size, axis = x.shape[axis], axis % len(x.shape)
    window = ir.Window((1, size), padding=((0, 0), (size - 1, 0)))

    def pool(op: ir.Pool, tensor: ir.Tensor) -> ir.Tensor:
        rows = b.reshape(
            tensor, (1, math.prod(x.shape[:axis]), size, math.prod(x.shape[axis + 1 :]))
        )
        return b.reshape(b.add(op, rows), b.shape)

    def in_float() -> ir.Tensor:
        return pool(ir.Pool("sum", window), x.floats())

    def on_grid(grid: Grid) -> ir.Tensor:
        if not (codes := small_integers(x)):
            return Floats(b, in_float()).quantize(grid)
        codes = codes.for_kernels()
        return pool(
            ir.Pool("sum", window, codes.grid.zero_point, grid.rescale(codes.grid.scale)),
            codes.tensor,
        )

    return Deferred(b.shape, on_grid, in_float)


@rule(aten.prod.default, aten.prod.dim_int)
def product(b: Builder, x: Value, axis: int | torch.dtype | None, *_: Any) -> Value:
    """In float, since no integer holds the range of a long product. Halves multiply in turn."""
    reals = cast(b, x).floats()
    if not isinstance(axis, int) or not x.shape:
        reals, axis = b.reshape(reals, (reals.size,)), 0
    axis %= reals.rank
    while (size := reals.shape[axis]) > 1:
        if size % 2:
            reals = b.add(ir.Pad(tuple((0, int(i == axis)) for i in range(reals.rank)), 1.0), reals)
        halves = (
            gathered(b, reals, axis, np.arange(start, size + size % 2, 2)) for start in (0, 1)
        )
        reals = b.map(operator.mul, *halves)
    return Floats(b, b.reshape(reals, b.shape))


def _reversed(x: ir.Expr) -> ir.Expr:
    """Turns the order of a type's values around, and back."""
    return x * -1 if x.dtype == ir.FLOAT32 else (-1 - x.cast(ir.INT32)).cast(x.dtype)


def _is_minimum(b: Builder) -> bool:
    return str(b.node.target).split(".")[1] in ("all", "amin", "argmin", "min")


@rule(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
def extreme(b: Builder, x: Value, dims: Sequence[int] = (), *_: Any) -> Value:
    axes = reduced_axes(x, dims)

    def reduce(tensor: ir.Tensor) -> ir.Tensor:
        if _is_minimum(b):
            return b.reshape(b.map(_reversed, b.reduce("max", axes, _reversed, tensor)), b.shape)
        return b.reshape(b.reduce("max", axes, lambda element: element, tensor), b.shape)

    return moved(b, x, reduce)


@rule(aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims)
def any_or_all(b: Builder, x: Value, dims: Sequence[int] | int | None = None, *_: Any) -> Value:
    if b.node.all_input_nodes[0].meta["val"].dtype != torch.bool:
        raise b.refusal("its input is not boolean", "Compare it first, as in x != 0")
    return extreme(b, x, [dims] if isinstance(dims, int) else dims or ())


@rule(aten.argmax.default, aten.argmin.default)
def position(b: Builder, x: Value, axis: int | None, *_: Any) -> Value:
    def find(grid: Grid) -> ir.Tensor:
        codes = x.exact()
        tensor = codes.tensor if codes else x.floats()
        tensor = b.reshape(tensor, (tensor.size,)) if axis is None else tensor
        body = _reversed if _is_minimum(b) else lambda element: element
        indices = b.reshape(b.reduce("argmax", [axis or 0], body, tensor), b.shape)
        return Quantized(b, indices, WHOLE).quantize(grid)

    # Deferred, so that `x.max(dim).values` alone asks nothing more of `x`.
    return Deferred(b.shape, find, lambda: Quantized(b, find(WHOLE), WHOLE).floats())


@rule(aten.max.dim, aten.min.dim)
def extreme_and_position(b: Builder, x: Value, axis: int, *_: Any) -> list[Value]:
    return [extreme(b, x, [axis]), position(b, x, axis)]
