"""The judge of a model that has no other: the IR's NumPy semantics, before any pass."""

from collections.abc import Sequence

import numpy as np

from quantport import ir
from quantport.formats.samples import Inputs, SampleReader, Slot
from quantport.targets.integer import IntegerBuild, run_in_logical_order
from quantport.verify.comparison import Findings, Judge
from quantport.verify.locate import first_departure

_NOTE = (
    "The judge is the model's integer IR, run by NumPy, which the target must equal bit for bit. "
    "There is no float model, so the cost of quantizing is not known."
)


class ReferenceJudge(Judge):
    build: IntegerBuild
    name = "the IR's NumPy semantics"
    reader = SampleReader()

    def __init__(self, build: IntegerBuild) -> None:
        self.build, self.graph = build, build.model.graph
        self.slots = [Slot(x.name, x.logical_shape, x.tensor.dtype) for x in self.graph.inputs]

    def examine(self, inputs: Sequence[Inputs]) -> Findings:
        interpreter = ir.Interpreter(self.graph)
        expected = [run_in_logical_order(self.graph, interpreter.run, x) for x in inputs]
        actual = self.build.run_afresh(inputs)
        departure = first_departure(self.build, inputs, expected, actual)
        expected, actual = (
            [list(map(_real, outputs, self.graph.outputs)) for outputs in calls]
            for calls in (expected, actual)
        )
        return Findings(expected, actual, [y.scale for y in self.graph.outputs], departure, [_NOTE])


def _real(y: np.ndarray, port: ir.Port) -> np.ndarray:
    return y if port.scale is None else (y.astype(float) - (port.zero_point or 0)) * port.scale
