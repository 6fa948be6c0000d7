"""Runs a graph with NumPy."""

from collections.abc import Sequence

import numpy as np

from quantport.ir.graph import Graph
from quantport.ir.tensor import Tensor, require


class Values(dict[Tensor, np.ndarray]):
    """The value of each tensor; constants need no entry."""

    def __missing__(self, tensor: Tensor) -> np.ndarray:
        if tensor.data is None:
            raise KeyError(tensor)
        return tensor.data

    def bind(self, tensors: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            require((array.shape, array.dtype) == tensor.type, "a value is not {}", tensor.type)
            self[tensor] = array


class Interpreter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.reset()

    def reset(self) -> None:
        self.state = [state.initial for state in self.graph.states]

    def trace(self, inputs: Sequence[np.ndarray]) -> Values:
        """Runs the graph once, and keeps every tensor."""
        values = Values()
        values.bind(self.graph.sources, [*inputs, *self.state])
        for node in self.graph.nodes:
            values.bind(node.outputs, node.op.results([values[x] for x in node.inputs]))
        self.state = [values[state.next].copy() for state in self.graph.states]
        return values

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.trace(inputs)
        return [values[port.tensor] for port in self.graph.outputs]
