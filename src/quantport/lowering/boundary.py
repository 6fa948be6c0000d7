"""The tensors that enter and leave a graph: inputs, mutated buffers and outputs."""

from dataclasses import replace

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid
from quantport.lowering.values import Constant, Floats, Quantized, Value

# How the device holds each of PyTorch's integer types.
INTEGER_TYPES = {
    torch.bool: ir.UINT8,
    torch.uint8: ir.UINT8,
    torch.int8: ir.INT8,
    torch.int16: ir.INT16,
    torch.int32: ir.INT32,
    torch.int64: ir.INT32,
}


def integer_grid(dtype: torch.dtype) -> Grid:
    return Grid.spanning(*ir.limits(INTEGER_TYPES[dtype]))


class Entry(Value):
    """An input or a state. It is stored as codes if all its readers ask for the same ones.

    Until `settle` decides that, readers get tensors that nothing writes yet. What then writes
    them goes into the graph of `b`, which runs first.
    """

    def __init__(self, b: Builder, dtype: torch.dtype) -> None:
        self.b, self.shape = b, b.shape
        self.asked: dict[Grid | None, ir.Tensor] = {}
        self.stored: Quantized | Floats | None = None
        if not dtype.is_floating_point:
            self._store(integer_grid(dtype))

    def exact(self) -> Quantized | None:
        return self.stored.exact() if self.stored else None

    def quantize(self, grid: Grid) -> ir.Tensor:
        if self.stored:
            return self.stored.quantize(grid)
        return self.asked.setdefault(grid, ir.Tensor(self.shape, grid.dtype))

    def floats(self) -> ir.Tensor:
        if self.stored:
            return self.stored.floats()
        return self.asked.setdefault(None, ir.Tensor(self.shape, ir.FLOAT32))

    def settle(self) -> Quantized | Floats:
        if self.stored:
            return self.stored
        grids = {grid and grid.widened for grid in self.asked}
        grid = grids.pop() if len(grids) == 1 else None
        # A symmetric range lacks the lowest code. Letting that one pass saves a whole clamp.
        stored = self._store(grid and replace(grid, low=grid.low + 1))
        for asked, promised in self.asked.items():
            value = stored.quantize(asked) if asked else stored.floats()
            _write(self.b, promised, ir.Reshape(self.shape), value)
        return stored

    def _store(self, grid: Grid | None) -> Quantized | Floats:
        tensor = ir.Tensor(self.shape, grid.dtype if grid else ir.FLOAT32)
        self.stored = Quantized(self.b, tensor, grid) if grid else Floats(self.b, tensor)
        return self.stored


def input_port(entry: Entry, example: torch.Tensor, feed: Builder) -> ir.Port:
    """The port that fills `entry`, with its bytes ordered as the example's."""
    stored = entry.settle()
    identity = tuple(range(example.dim()))
    order = identity if example.is_contiguous() else tuple(example.dim_order())
    dtype = INTEGER_TYPES.get(example.dtype, stored.tensor.dtype)
    tensor = value = ir.Tensor(tuple(example.shape[axis] for axis in order), dtype)
    if dtype == ir.UINT8:
        value = feed.map(lambda x: (x.cast(ir.INT32) - 128).cast(ir.INT8), tensor)
    _write(feed, stored.tensor, ir.Transpose(tuple(np.argsort(order).tolist())), value)
    port = _port(tensor, entry.b.node.name, stored if example.is_floating_point() else None)
    return port if order == identity else replace(port, order=order)


def state(entry: Entry, initial: Constant, written: Value) -> ir.State:
    if not entry.asked and (codes := written.exact()):  # nothing reads it, so any grid will do
        entry.quantize(codes.grid)
    stored = entry.settle()
    if isinstance(stored, Quantized):
        first, following = (x.quantize(stored.grid.widened) for x in (initial, written))
    else:
        first, following = initial.floats(), written.floats()
    assert first.data is not None
    return ir.State(stored.tensor, following, first.data)


def output_port(b: Builder, value: Value, name: str) -> ir.Port:
    dtype = b.node.meta["val"].dtype
    if dtype.is_floating_point:
        codes = value.exact()
        return _port(codes.tensor if codes else value.floats(), name, codes)
    tensor = value.quantize(grid := integer_grid(dtype))
    if INTEGER_TYPES[dtype] == ir.UINT8:
        tensor = b.map(lambda x: grid.steps(x).cast(ir.UINT8), tensor)
    return ir.Port(tensor, name)


def _port(tensor: ir.Tensor, name: str, value: Value | None) -> ir.Port:
    if isinstance(value, Quantized):
        return ir.Port(tensor, name, value.grid.scale, value.grid.zero_point)
    return ir.Port(tensor, name)


def _write(b: Builder, result: ir.Tensor, op: ir.Op, x: ir.Tensor) -> None:
    b.graph.nodes.append(ir.Node(op, (x,), (result,), b.node.name))
