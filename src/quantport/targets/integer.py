"""What the targets that start from the IR have in common."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch

from quantport import ir
from quantport.lowering import lower
from quantport.passes import optimize
from quantport.targets.interface import Build, Request, TensorSpec


class IntegerBuild(Build):
    """Lowers and optimizes the program. A subclass executes `graph`."""

    def __init__(self, request: Request) -> None:
        self.name = request.name
        self.lowered = lower(request.program)
        self.graph = optimize(self.lowered.graph)
        self.inputs = [_spec(port) for port in self.graph.inputs]
        self.outputs = [_spec(port) for port in self.graph.outputs]
        self.float_layers = list(dict.fromkeys(n.layer for n in self.graph.nodes if _is_float(n)))

    @abstractmethod
    def execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Runs the graph on arrays that have the types of its ports' tensors."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        ports = self.graph.inputs
        return self.execute(
            [x.transpose(p.order) if p.order else x for x, p in zip(inputs, ports, strict=True)]
        )


def _spec(port: ir.Port) -> TensorSpec:
    dtype = getattr(torch, port.tensor.dtype.name)
    return TensorSpec(port.name, port.logical_shape, dtype, port.scale, port.zero_point)


def _is_float(node: ir.Node) -> bool:
    return any(x.dtype == ir.FLOAT32 for x in (*node.inputs, *node.outputs))
