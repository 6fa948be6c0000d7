"""Operators that only move elements: reshapes, permutations, padding, slices and joins."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.casts import cast
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import Constant, Deferred, Quantized, Value, moved
from quantport.pytorch.rules.indexing import broadcast, fixed_pattern, gathered

aten = torch.ops.aten


@rule(
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
    rearranges=True,
)
def identity(b: Builder, x: Value, *_: Any) -> Value:
    return x


@rule(aten._to_copy.default)
def convert(b: Builder, x: Value, *_: Any) -> Value:
    return cast(b, x)


@rule(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze,
    aten.unsqueeze.default,
    rearranges=True,
)
def reshape(b: Builder, x: Value, *_: Any) -> Value:
    return moved(b, x, lambda tensor: b.reshape(tensor, b.shape))


@rule(aten.permute.default, rearranges=True)
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return moved(b, x, lambda tensor: b.transpose(tensor, [axis % len(dims) for axis in dims]))


@rule(aten.transpose.int, aten.t.default, rearranges=True)
def transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(b, x, order)


def take(b: Builder, x: Value, kept: dict[int, slice], shape: ir.Shape) -> Value:
    """Slices some axes; `shape` may drop those that end up with one element."""
    kept = {axis % len(x.shape): part for axis, part in kept.items()}
    ranges = tuple(range(size)[kept.get(axis, slice(None))] for axis, size in enumerate(x.shape))
    if tuple(map(len, ranges)) == x.shape == shape:
        return x
    if 0 in shape:
        return Constant(b, torch.empty(shape))
    return moved(b, x, lambda tensor: b.reshape(b.add(ir.Slice(ranges), tensor), shape), shape)


@rule(aten.slice.Tensor, rearranges=True)
def slice_axis(
    b: Builder, x: Value, axis: int, start: int | None, stop: int | None, step: int
) -> Value:
    return take(b, x, {axis: slice(start, stop, step)}, b.shape)


@rule(aten.select.int, rearranges=True)
def select(b: Builder, x: Value, axis: int, index: int) -> Value:
    return take(b, x, {axis: slice(index, index + 1 or None)}, b.shape)


@rule(aten.split.Tensor, aten.split_with_sizes.default, rearranges=True)
def split(b: Builder, x: Value, _: Any, axis: int) -> list[Value]:
    shapes = [tuple(part.shape) for part in b.node.meta["val"]]
    stops = accumulate(shape[axis] for shape in shapes)
    return [
        take(b, x, {axis: slice(stop - shape[axis], stop)}, shape)
        for shape, stop in zip(shapes, stops, strict=True)
    ]


@rule(aten.cat.default)
def concatenate(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape]
    codes = [part.exact() for part in parts]
    if codes[0] and all(part and part.grid.widened == codes[0].grid.widened for part in codes):
        grids = [part.grid for part in codes if part]
        grid = replace(grids[0], low=min(g.low for g in grids), high=max(g.high for g in grids))
        return Quantized(b, b.concat([part.tensor for part in codes if part], axis), grid)
    return Deferred(
        b.shape,
        lambda grid: b.concat([part.quantize(grid) for part in parts], axis),
        lambda: b.concat([part.floats() for part in parts], axis),
    )


@rule(aten.slice_scatter.default)
def slice_scatter(b: Builder, x: Value, part: Value, axis: int, *bounds: int | None) -> Value:
    """What `x[a:b] = part` becomes in a functional graph."""
    axis %= len(x.shape)
    written = range(x.shape[axis])[slice(*bounds)]
    if written.step != 1 or not written:
        picks = np.arange(x.shape[axis])
        picks[slice(*bounds)] = x.shape[axis] + np.arange(len(written))
        both = concatenate(b, [x, part], axis)
        return moved(b, both, lambda tensor: gathered(b, tensor, axis, picks))

    def kept(start: int, stop: int) -> Value:
        shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
        return take(b, x, {axis: slice(start, stop)}, shape)

    return concatenate(b, [kept(0, written.start), part, kept(written.stop, x.shape[axis])], axis)


@rule(aten.select_scatter.default)
def select_scatter(b: Builder, x: Value, part: Value, axis: int, index: int) -> Value:
    shape = tuple(1 if i == axis % len(x.shape) else size for i, size in enumerate(x.shape))
    part = moved(b, part, lambda tensor: b.reshape(tensor, shape), shape)
    return slice_scatter(b, x, part, axis, index, index + 1 or None)


@rule(aten.copy.default)
def copy(b: Builder, _: Value, x: Value, *options: Any) -> Value:
    return moved(b, cast(b, x, -1), lambda tensor: broadcast(b, tensor, b.shape))


@rule(aten.pad.default)
def pad(b: Builder, x: Value, amounts: Sequence[int], mode: str, value: float | None) -> Value:
    if mode == "constant":
        return pad_constant(b, x, amounts, value or 0.0)
    return fixed_pattern(b, x, amounts, mode, value)


@rule(aten.constant_pad_nd.default)
def pad_constant(b: Builder, x: Value, amounts: Sequence[int], value: float) -> Value:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))  # from the last axis back
    edges = [(0, 0)] * (len(x.shape) - len(pairs)) + pairs[::-1]
    padding = tuple((max(0, before), max(0, after)) for before, after in edges)
    cropped = tuple(size - sum(added) for size, added in zip(b.shape, padding, strict=True))
    crops = (slice(max(0, -before), after if after < 0 else None) for before, after in edges)
    x = take(b, x, dict(enumerate(crops)), cropped)

    def on_grid(grid: Grid) -> ir.Tensor:
        return b.add(ir.Pad(padding, int(grid.encode(value))), x.quantize(grid))

    if codes := x.exact():
        code = int(codes.grid.widened.encode(value))
        grid = replace(codes.grid, low=min(codes.grid.low, code), high=max(codes.grid.high, code))
        if grid.decode(code) == np.float32(value):
            return Quantized(b, b.add(ir.Pad(padding, code), codes.tensor), grid)
    return Deferred(b.shape, on_grid, lambda: b.add(ir.Pad(padding, value), x.floats()))
