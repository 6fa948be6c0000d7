"""Checks, runs and measures the ONNX model."""

import re
from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime
from onnxscript import ir

from quantport.errors import QuantportError
from quantport.pytorch.capture import Program
from quantport.pytorch.exporters.common import ExportedBuild, explained, refusal
from quantport.pytorch.exporters.onnx.export import NEXT, export
from quantport.targets.interface import Costs, Request

_FATAL_ONLY = 4  # errors reach us as exceptions


class OnnxBuild(ExportedBuild):
    def __init__(self, program: Program, request: Request) -> None:
        super().__init__(program, request)
        with explained("onnx"):
            model = export(program.exported, self.name, self.inputs, self.outputs)
            self.data = ir.to_proto(model).SerializeToString()
        self.node_names = [str(node.name) for node in model.graph]
        self.state_names = [str(x.name) for x in model.graph.inputs[len(self.inputs) :]]
        self.state: dict[str, np.ndarray] = {}
        options = onnxruntime.SessionOptions()  # the defaults, but for the log level
        options.log_severity_level = _FATAL_ONLY
        try:
            onnx.checker.check_model(self.data, full_check=True)
            self.session = onnxruntime.InferenceSession(
                self.data, options, providers=["CPUExecutionProvider"]
            )
            self._execute(self.examples)
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise refusal("onnx", self._layers_in(error), _reason(error)) from error

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            results = self._execute(inputs)
        except Exception as error:
            where = "".join(f" in layer {layer!r}" for layer in self._layers_in(error)[:1])
            raise QuantportError(
                f"ONNX Runtime fails{where}: {_reason(error)}. Check the inputs' sizes and values."
            ) from error
        self.state = dict(zip(self.state_names, results[len(self.outputs) :], strict=True))
        return results[: len(self.outputs)]

    def reset(self) -> None:
        self.state = {}

    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.onnx": self.data}

    def costs(self, measure: bool) -> Costs:
        method = (
            "Flash is the exact size of the .onnx file, without ONNX Runtime. MACs are counted "
            "from the graph, at the sizes of the example inputs."
        )
        return Costs(method, self.layers, flash=len(self.data))

    def _execute(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        feeds = {spec.name: x for spec, x in zip(self.inputs, inputs, strict=True)}
        wanted = [spec.name for spec in self.outputs] + [x + NEXT for x in self.state_names]
        return self.session.run(wanted, feeds | self.state)

    def _layers_in(self, error: Exception) -> list[str]:
        words = set(re.split(r"[\s'(),:]+", str(error)))
        return [name.rpartition("/")[0] for name in self.node_names if name in words]


def _reason(error: Exception) -> str:
    return " ".join(str(error).rpartition("Status Message:")[2].split()).removesuffix(".")
