"""Chooses the order in which each tensor's axes are stored.

Lowering wraps each NHWC operator in transposes. Here a transpose only relabels axes. An operator
that works in any order follows its inputs, and data moves only for one that cannot.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from quantport import ir

Order = tuple[int, ...]
T = TypeVar("T")


class View(NamedTuple):
    """`stored` is the logical tensor transposed by `order`."""

    stored: ir.Tensor
    order: Order

    def is_stored_as(self, order: Order) -> bool:
        """Axes of one element may stand anywhere."""
        long = [axis for axis, size in zip(self.order, self.stored.shape, strict=True) if size > 1]
        return long == [axis for axis in order if axis in long]


def choose_layouts(graph: ir.Graph) -> ir.Graph:
    layout = _Layout(replace(graph, nodes=[]))
    for node in graph.nodes:
        layout.place(node)
    layout.graph.outputs = [replace(p, tensor=layout.logical(p.tensor)) for p in graph.outputs]
    layout.graph.states = [replace(s, next=layout.logical(s.next)) for s in graph.states]
    return layout.graph


class _Layout:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.views: dict[ir.Tensor, View] = {}
        self.moves: dict[tuple[ir.Op, ir.Tensor], ir.Tensor] = {}
        self.producers: dict[ir.Tensor, ir.Node] = {}
        self.layer = ""

    def view(self, x: ir.Tensor) -> View:
        return self.views.get(x) or View(x, tuple(range(x.rank)))

    def logical(self, x: ir.Tensor) -> ir.Tensor:
        return self.arranged(x, tuple(range(x.rank)))

    def place(self, node: ir.Node) -> None:
        self.layer = node.layer
        op, first = node.op, node.inputs[0]
        if isinstance(op, ir.Transpose):
            stored, order = self.view(first)
            self.views[node.output] = View(stored, tuple(map(op.order.index, order)))
        elif isinstance(op, ir.Reshape):
            self.views[node.output] = self.reshaped(first, op.shape)
        elif isinstance(op, ir.Map | ir.Reduce | ir.Pad | ir.Slice | ir.Concat | ir.Gather):
            # A gather's indices are a vector, whatever the order of its data.
            data = node.inputs[:1] if isinstance(op, ir.Gather) else node.inputs
            order = self.cheapest_order(op, data)
            inputs = [self.arranged(x, order) for x in data]
            inputs += map(self.logical, node.inputs[len(data) :])
            result = self.graph.add(_permuted(op, order), *inputs, layer=node.layer).output
            self.views[node.output] = View(result, order)
        else:
            self.graph.nodes.append(replace(node, inputs=tuple(map(self.logical, node.inputs))))

    def cheapest_order(self, op: ir.Op, inputs: Sequence[ir.Tensor]) -> Order:
        if isinstance(op, ir.Reduce) and op.body.dtype == ir.FLOAT32 and len(op.axes) > 1:
            return tuple(range(inputs[0].rank))  # a float sum depends on its order
        variables = sorted((x for x in inputs if x.data is None), key=lambda x: -x.size) or inputs
        views = [self.view(x) for x in variables]

        def bytes_moved(order: Order) -> int:
            pending = (view for view in views if not view.is_stored_as(order))
            return sum(
                v.stored.nbytes
                for v in pending
                if (_transpose(v, order), v.stored) not in self.moves
            )

        return min((view.order for view in views), key=bytes_moved)

    def arranged(self, x: ir.Tensor, order: Order) -> ir.Tensor:
        """`x` stored in `order`."""
        view = self.view(x)
        if view.is_stored_as(order):
            return self.reshape(view.stored, _pick(x.shape, order))
        return self.move(_transpose(view, order), view.stored)

    def reshaped(self, x: ir.Tensor, shape: ir.Shape) -> View:
        """Keeps the stored order, unless the new shape merges axes that it keeps apart."""
        stored, order = self.view(x)
        model = np.empty(stored.shape, np.int8).transpose(np.argsort(order))
        try:
            strides = np.reshape(model, shape, copy=False).strides
        except ValueError:
            return View(self.reshape(self.logical(x), shape), tuple(range(len(shape))))
        order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        return View(self.reshape(stored, _pick(shape, order)), order)

    def reshape(self, x: ir.Tensor, shape: ir.Shape) -> ir.Tensor:
        if (producer := self.producers.get(x)) and isinstance(producer.op, ir.Reshape):
            x = producer.inputs[0]
        return x if x.shape == shape else self.move(ir.Reshape(shape), x)

    def move(self, op: ir.Op, x: ir.Tensor) -> ir.Tensor:
        if x.data is not None:
            return ir.Tensor.constant(op.results([x.data])[0])
        if (op, x) not in self.moves:
            node = self.graph.add(op, x, layer=self.layer)
            self.moves[op, x], self.producers[node.output] = node.output, node
        return self.moves[op, x]


def _pick(values: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def _transpose(view: View, order: Order) -> ir.Transpose:
    return ir.Transpose(tuple(map(view.order.index, order)))


def _permuted(op: ir.Op, order: Order) -> ir.Op:
    """The operator for inputs and a result that are all stored in `order`."""
    match op:
        case ir.Reduce():
            return replace(op, axes=tuple(sorted(map(order.index, op.axes))))
        case ir.Pad():
            return replace(op, padding=_pick(op.padding, order))
        case ir.Slice():
            return replace(op, ranges=_pick(op.ranges, order))
        case ir.Concat() | ir.Gather():
            return replace(op, axis=order.index(op.axis))
    return op
