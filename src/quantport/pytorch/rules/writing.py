"""What filling a buffer, or writing to it at an index, becomes in a functional graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.functions import magnitude
from quantport.lowering.grid import WHOLE
from quantport.lowering.registry import rule
from quantport.lowering.values import Constant, Deferred, Value, moved
from quantport.pytorch.rules.indexing import rearranged
from quantport.pytorch.rules.selection import where

aten = torch.ops.aten


@rule(aten.full_like.default)
def fill(b: Builder, _: Value, value: float, *options: Any) -> Value:
    return Constant(b, torch.full(b.shape, value, dtype=b.node.meta["val"].dtype))


@rule(aten.index_put.default)
def index_put(
    b: Builder, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool
) -> Value:
    """The new rows are appended, and each position picks its own row or the last written to it."""
    (axis, chosen), *others = [(axis, item) for axis, item in enumerate(indices) if item]
    index_type = b.node.args[1][axis].meta["val"].dtype  # type: ignore[index, union-attr]
    if index_type == torch.bool and not (others or accumulate or new.shape):
        shape = chosen.shape + (1,) * (len(x.shape) - axis - len(chosen.shape))
        return where(b, moved(b, chosen, lambda mask: b.reshape(mask, shape), shape), new, x)
    if others or accumulate or index_type not in (torch.int32, torch.int64):
        raise b.refusal(
            "it writes several values through a mask, along several axes or by adding",
            "Assign by integer indices along one axis, or use torch.where",
        )
    size, count = x.shape[axis], int(np.prod(chosen.shape))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    origins = np.arange(np.prod(new.shape, dtype=int)).reshape(new.shape)
    full = (*before, *chosen.shape, *after)
    origins = np.broadcast_to(origins.reshape(new.shape[-len(full) :]), full)

    def source(position: ir.Expr, index: ir.Expr, row: ir.Expr) -> ir.Expr:
        missed = magnitude(index - (index >> 31) * size - position).minimum(1)
        return row + (position - row) * missed

    positions = ir.Tensor.constant(np.arange(size, dtype=np.int32)[:, None])
    rows = ir.Tensor.constant(np.arange(size, size + count, dtype=np.int32))
    targets = b.reshape(chosen.quantize(WHOLE), (count,))
    sources = b.reshape(b.reduce("max", [1], source, positions, targets, rows), (size,))

    def written(old: ir.Tensor, added: ir.Tensor) -> ir.Tensor:
        added = b.reshape(rearranged(b, added, origins), (*before, count, *after))
        return b.add(ir.Gather(axis), b.add(ir.Concat(axis), old, added), sources)

    return Deferred(
        b.shape,
        lambda grid: written(x.quantize(grid), new.quantize(grid)),
        lambda: written(x.floats(), new.floats()),
    )
