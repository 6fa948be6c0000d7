"""The `reference` target: the IR itself, run by NumPy."""

import numpy as np

from quantport import ir
from quantport.targets.integer import IntegerBuild
from quantport.targets.interface import Costs, LayerCost, Request


class ReferenceBuild(IntegerBuild):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.interpreter = ir.Interpreter(self.graph)

    def execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return self.interpreter.run(inputs)

    def reset(self) -> None:
        self.interpreter.reset()

    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.ir": ir.to_text(self.graph).encode()}

    def costs(self, measure: bool) -> Costs:
        layers = [LayerCost(n.layer, type(n.op).__name__.lower(), n.macs) for n in self.graph.nodes]
        return Costs("MACs are counted from the IR. Size and speed need a device target.", layers)


build = ReferenceBuild
