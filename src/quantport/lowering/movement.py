"""Operators that only move elements: permutations, padding, slices and joins."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.indexing import gathered
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Constant, Deferred, Quantized, Value, combined


def permute(b: LayerBuilder, x: Value, dims: Sequence[int]) -> Value:
    return x.moved(b, lambda tensor: b.transpose(tensor, [axis % len(dims) for axis in dims]))


def swap_axes(b: LayerBuilder, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(b, x, order)


def take(b: LayerBuilder, x: Value, kept: dict[int, slice], shape: ir.Shape) -> Value:
    """Slices some axes. The result's `shape` may drop axes that end up with one element."""
    kept = {axis % len(x.shape): part for axis, part in kept.items()}
    ranges = tuple(range(size)[kept.get(axis, slice(None))] for axis, size in enumerate(x.shape))
    if tuple(map(len, ranges)) == x.shape == shape:
        return x
    if 0 in shape:
        return Constant(b, np.empty(shape, np.float32))
    return x.moved(b, lambda tensor: b.reshape(b.add(ir.Slice(ranges), tensor), shape), shape)


def split(b: LayerBuilder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    stops = accumulate(sizes)
    return [_stretch(b, x, axis, end - size, end) for size, end in zip(sizes, stops, strict=True)]


def _stretch(b: LayerBuilder, x: Value, axis: int, start: int, stop: int) -> Value:
    shape = list(x.shape)
    shape[axis] = stop - start
    return take(b, x, {axis: slice(start, stop)}, tuple(shape))


def concatenate(b: LayerBuilder, parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape]
    codes = [exact for part in parts if (exact := part.exact())]
    if len(codes) < len(parts) or len({part.qparams.widened for part in codes}) > 1:
        return combined(b, lambda *tensors: b.concat(tensors, axis), *parts)
    low, high = min(part.qparams.low for part in codes), max(part.qparams.high for part in codes)
    qparams = replace(codes[0].qparams, low=low, high=high)
    return Quantized(b, b.concat([part.tensor for part in codes], axis), qparams)


def slice_scatter(b: LayerBuilder, x: Value, part: Value, axis: int, *bounds: int | None) -> Value:
    """`x` with `part` in place of `slice(*bounds)` along `axis`."""
    written = range(x.shape[axis])[slice(*bounds)]
    if written.step != 1 or not written:
        picks = np.arange(x.shape[axis])
        picks[slice(*bounds)] = x.shape[axis] + np.arange(len(written))
        both = concatenate(b, [x, part], axis)
        return both.moved(b, lambda tensor: gathered(b, tensor, axis % tensor.rank, picks))
    before = _stretch(b, x, axis, 0, written.start)
    return concatenate(b, [before, part, _stretch(b, x, axis, written.stop, x.shape[axis])], axis)


def pad(b: LayerBuilder, x: Value, edges: Sequence[tuple[int, int]], value: float = 0.0) -> Value:
    """`edges` has the amounts before and after each axis. A negative amount crops."""
    padding = tuple((max(0, before), max(0, after)) for before, after in edges)
    cropped = tuple(size - sum(added) for size, added in zip(b.shape, padding, strict=True))
    crops = (slice(max(0, -before), after if after < 0 else None) for before, after in edges)
    x = take(b, x, dict(enumerate(crops)), cropped)

    def in_integers(qparams: QParams) -> ir.Tensor:
        return b.add(ir.Pad(padding, int(qparams.encode(value))), x.quantize(qparams))

    if codes := x.exact():
        code = int(codes.qparams.widened.encode(value))
        low, high = min(codes.qparams.low, code), max(codes.qparams.high, code)
        qparams = replace(codes.qparams, low=low, high=high)
        if qparams.decode(code) == np.float32(value):
            return Quantized(b, b.add(ir.Pad(padding, code), codes.tensor), qparams)
    return Deferred(b.shape, in_integers, lambda: b.add(ir.Pad(padding, value), x.floats()))
