"""Operators that pick elements: by a fixed pattern, or by indices known only at run time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.grid import WHOLE, Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import Constant, Deferred, Quantized, Value, moved
from quantport.pytorch.compat import pytree

aten = torch.ops.aten


def rearranged(b: Builder, x: ir.Tensor, origins: np.ndarray) -> ir.Tensor:
    """`x.flat[origins]`: one axis at a time if that is possible, which needs far fewer indices."""
    if np.array_equal(origins.ravel(), np.arange(x.size)):
        return b.reshape(x, origins.shape)
    if origins.ndim >= x.rank:
        x = b.reshape(x, (1,) * (origins.ndim - x.rank) + x.shape)
        picks = [
            np.moveaxis(places, axis, 0).reshape(origins.shape[axis], -1)
            for axis, places in enumerate(np.unravel_index(origins, x.shape))
        ]
        if not any(np.ptp(places, axis=1).any() for places in picks):
            for axis, places in enumerate(picks):
                x = gathered(b, x, axis, places[:, 0])
            return x
    return b.reshape(gathered(b, b.reshape(x, (x.size,)), 0, origins.ravel()), origins.shape)


def broadcast(b: Builder, x: ir.Tensor, shape: ir.Shape) -> ir.Tensor:
    return rearranged(b, x, np.broadcast_to(np.arange(x.size).reshape(x.shape), shape))


def gathered(b: Builder, x: ir.Tensor, axis: int, picks: np.ndarray) -> ir.Tensor:
    if np.array_equal(picks, np.arange(x.shape[axis])):
        return x
    return b.add(ir.Gather(axis), x, ir.Tensor.constant(picks.astype(np.int32)))


@rule(
    aten.diagonal.default,
    aten.expand.default,
    aten.flip.default,
    aten.reflection_pad1d.default,
    aten.reflection_pad2d.default,
    aten.repeat.default,
    aten.replication_pad1d.default,
    aten.replication_pad2d.default,
    aten.roll.default,
    aten.unfold.default,
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten._upsample_nearest_exact1d.vec,
    aten._upsample_nearest_exact2d.vec,
)
def fixed_pattern(b: Builder, x: Value, *options: Any) -> Value:
    """PyTorch runs the operator on the elements' positions, so its own rules for edges hold."""
    if any(
        isinstance(v, Value) and not isinstance(v, Constant) for v in pytree.tree_leaves(options)
    ):
        raise b.refusal("it has indices that are computed at run time", "Index along one axis")
    plain = pytree.tree_map_only(Constant, lambda c: c.data, options)
    # In float32, as a resize finds its neighbours in its input's precision. So in two parts.
    parts = np.divmod(np.arange(math.prod(x.shape)).reshape(x.shape), 2**24)
    high, low = (b.call(torch.tensor(part).float(), *plain).long().numpy() for part in parts)
    return moved(b, x, lambda tensor: rearranged(b, tensor, np.asarray(high * 2**24 + low)))


@rule(aten.index_select.default)
def index_select(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    def pick(tensor: ir.Tensor) -> ir.Tensor:
        vector = b.reshape(indices.quantize(WHOLE), (math.prod(indices.shape),))
        return b.add(ir.Gather(axis % tensor.rank), tensor, vector)

    picked = moved(b, x, lambda tensor: b.reshape(pick(tensor), b.shape))
    if axis != 0 or picked.exact() or not isinstance(x, Constant) or not (blocks := x.blocks()):
        return picked

    def in_float() -> ir.Tensor:  # a table with a scale for each row or group stays in bytes
        steps, scales = (pick(ir.Tensor.constant(part)) for part in blocks)
        return b.reshape(
            b.map(lambda step, scale: step.cast(ir.FLOAT32) * scale, steps, scales), b.shape
        )

    return Deferred(b.shape, picked.quantize, in_float)


@rule(aten.gather.default)
def gather(b: Builder, x: Value, axis: int, indices: Value, *options: Any) -> Value:
    if isinstance(indices, Constant):
        return fixed_pattern(b, x, axis, indices, *options)
    size, stride = x.shape[axis], math.prod(x.shape[axis % len(x.shape) + 1 :])
    places = np.indices(indices.shape)
    places[axis] = 0
    starts = ir.Tensor.constant(np.ravel_multi_index(tuple(places), x.shape).astype(np.int32))
    flat = b.map(
        lambda i, start: i.maximum(0).minimum(size - 1) * stride + start,
        indices.quantize(WHOLE),
        starts,
    )
    vector = moved(b, x, lambda tensor: b.reshape(tensor, (tensor.size,)), (math.prod(x.shape),))
    return index_select(b, vector, 0, Quantized(b, flat, WHOLE))


@rule(aten.embedding.default)
def embedding(b: Builder, table: Value, indices: Value, *_: Any) -> Value:
    return index_select(b, table, 0, indices)


@rule(aten.index.Tensor)
def index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    (axis, chosen), *others = [(axis, item) for axis, item in enumerate(indices) if item]
    if others or isinstance(chosen, Constant):
        return fixed_pattern(b, x, indices)
    size = x.shape[axis]

    def wrapped(grid: Grid) -> ir.Tensor:  # a negative index counts from the end
        return b.map(lambda i: i - (i >> 31) * size, chosen.quantize(grid))

    return index_select(b, x, axis, Deferred(chosen.shape, wrapped, chosen.floats))
