"""Checks, runs and measures the .pte."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import SymInt

from quantport.engines.process import ChildFailure
from quantport.errors import QuantportError
from quantport.pytorch.capture import Program
from quantport.pytorch.exporters.common import ExportedBuild, explained, refusal
from quantport.pytorch.exporters.executorch.kernels import fit_to_kernels
from quantport.pytorch.exporters.executorch.runtime import Method, worker
from quantport.pytorch.exporters.executorch.serialize import serialize
from quantport.pytorch.nodes import written_state
from quantport.pytorch.ops import register_ops
from quantport.targets.interface import Costs, Request

TARGET = "executorch"


class ExecuTorchBuild(ExportedBuild):
    def __init__(self, program: Program, request: Request) -> None:
        super().__init__(program, request)
        self.is_stateful = bool(written_state(program.exported))
        self.bounds = self._bounds()
        worker()  # starts while we export
        with explained(TARGET):
            register_ops()
            self.pte = serialize(fit_to_kernels(program.exported))
        self.method: Method | None = None
        self._check()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for (index, axis), most in self.bounds.items():
            if (size := inputs[index].shape[axis]) > most:
                raise QuantportError(
                    f"axis {axis} of input {self.inputs[index].name!r} has size {size}, but memory "
                    f"is planned for {most}. Compile with a larger `max` for that Dim."
                )
        if self.method and not self.method.worker.is_usable:
            if self.is_stateful:
                raise QuantportError(
                    "ExecuTorch's runtime has stopped, and the model's state is lost. Call reset()."
                )
            self.method = None
        try:
            self.method = self.method or Method(self.pte.data)
            return self.method.run(inputs)
        except ChildFailure as failure:
            layers, reason = self._diagnose(str(failure))
            where = f" in layer {' or '.join(map(repr, layers[:3]))}" if layers else ""
            raise QuantportError(
                f"ExecuTorch fails{where}: {reason}. Check the inputs' sizes and values."
            ) from failure

    def reset(self) -> None:
        self.method = None

    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.pte": self.pte.data}

    def costs(self, measure: bool) -> Costs:
        method = (
            "Flash is the exact size of the .pte file and RAM that of its planned arena, both "
            "without ExecuTorch's runtime. MACs are counted from the graph, at the sizes of the "
            "example inputs."
        )
        return Costs(method, self.layers, flash=len(self.pte.data), ram=self.pte.arena)

    def _bounds(self) -> dict[tuple[int, int], int]:
        """The largest size of each dynamic axis, by input and axis."""
        bounds: dict[tuple[int, int], int] = {}
        for index, value in enumerate(self.input_values):
            for axis, size in enumerate(value.shape):
                if isinstance(size, SymInt):
                    node: Any = size.node
                    most = node.shape_env.bound_sympy(node.expr).upper
                    if not most.is_Integer:
                        raise QuantportError(
                            f"axis {axis} of input {self.inputs[index].name!r} has no upper bound, "
                            "but ExecuTorch plans its memory ahead. Give one in dynamic_shapes, "
                            "such as torch.export.Dim('batch', max=32)."
                        )
                    bounds[index, axis] = int(most)
        return bounds

    def _check(self) -> None:
        """Loads and runs the file in a stock runtime."""
        try:
            known = worker().ask("operators")
            for operator, layer in self.pte.steps:
                if operator and operator not in known:
                    reason = f"the stock runtime has no kernel for {operator}"
                    raise refusal(TARGET, filter(None, [layer]), reason)
            Method(self.pte.data).run(self.examples)
        except ChildFailure as failure:
            raise refusal(TARGET, *self._diagnose(str(failure))) from failure

    def _diagnose(self, log: str) -> tuple[list[str], str]:
        """The layers that the runtime's log points to, and its first complaint."""
        complaint = re.search(r"(?:\[|executorch:)(\w+)\.(?:cpp|h):\d+\] (.*)", log)
        source, reason = complaint.groups() if complaint else ("", log.strip().rpartition("\n")[2])
        if step := re.search(r"instruction 0:(\d+)", log):
            steps = [self.pte.steps[int(step[1])]]
        else:  # an abort names only the kernel's source file
            stem = source.removeprefix("op_").removesuffix("xb")
            steps = [step for step in self.pte.steps if stem and f"::{stem}" in step[0]]
        layers = dict.fromkeys(layer for _, layer in steps if layer)
        return list(layers), reason.strip().removesuffix(".")
