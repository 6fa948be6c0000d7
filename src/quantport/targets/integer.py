"""What the targets that start from the IR have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from quantport import ir
from quantport.passes import optimize
from quantport.passes.rewriting import remove_dead_nodes
from quantport.pytorch.walk import Lowered, lower
from quantport.targets.interface import Build, Request, TensorSpec


@dataclass(frozen=True, kw_only=True)
class _GraphRequest(Request):
    graph: ir.Graph


class IntegerBuild(Build):
    """Lowers and optimizes the program. A subclass executes `graph`."""

    def __init__(self, request: Request) -> None:
        self.request, self.name = request, request.name
        given = isinstance(request, _GraphRequest) and request.graph
        self.graph = given or optimize(self.lowered.graph)
        self.inputs = [_spec(port) for port in self.graph.inputs]
        self.outputs = [_spec(port) for port in self.graph.outputs]
        self.float_layers = () if given else _float_layers(self.lowered.graph)

    @cached_property
    def lowered(self) -> Lowered:
        return lower(self.request.program)

    def with_graph(self, graph: ir.Graph) -> "IntegerBuild":
        """The same target for another graph: verification finds a fault by building parts."""
        return type(self)(_GraphRequest(**vars(self.request), graph=graph))

    @abstractmethod
    def execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Runs the graph on arrays that have the types of its ports' tensors."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.execute(in_port_order(self.graph, inputs))


def in_port_order(graph: ir.Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    pairs = zip(inputs, graph.inputs, strict=True)
    return [x.transpose(port.order) if port.order else x for x, port in pairs]


def _spec(port: ir.Port) -> TensorSpec:
    dtype = getattr(torch, port.tensor.dtype.name)
    return TensorSpec(port.name, port.logical_shape, dtype, port.scale, port.zero_point)


def _float_layers(graph: ir.Graph) -> list[str]:
    """Read before fusion, which can hide float arithmetic between two integer tensors."""
    names = (
        node.layer
        for node in remove_dead_nodes(graph).nodes
        if not isinstance(node.op, ir.Reshape | ir.Transpose)
        and any(x.dtype == ir.FLOAT32 for x in (*node.inputs, *node.outputs))
    )
    return list(dict.fromkeys(names))
