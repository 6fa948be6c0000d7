"""Checks that a graph is well formed. Each operator checks its own inputs."""

from collections.abc import Iterable

from quantport.ir.graph import Graph
from quantport.ir.tensor import DTYPES, InvalidGraph, Tensor, require


def verify(graph: Graph) -> None:
    written: set[Tensor] = set()

    def write(tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            require(x not in written and x.data is None, "a tensor is written once")
            written.add(x)

    def read(tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            require(x in written or x.data is not None, "a tensor is written before it is read")
            require(x.dtype in DTYPES and x.size > 0, "no tensor is {}", x.type)

    write(graph.sources)
    for node in graph.nodes:
        try:
            read(node.inputs)
            results = node.op.result_types(node.inputs)
            require(results == [x.type for x in node.outputs], "the results are {}", results)
            write(node.outputs)
        except InvalidGraph as error:
            raise InvalidGraph(f"{type(node.op).__name__} of {node.layer!r}: {error}") from None
    read(graph.sinks)
    for state in graph.states:
        initial = (state.initial.shape, state.initial.dtype)
        require(state.current.type == state.next.type == initial, "a state keeps its type")
