"""Describes an exported program: its inputs, outputs and layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import SymInt, Tensor
from torch.export import ExportedProgram

from quantport.pytorch.capture import Program
from quantport.pytorch.exporters.common.layers import float_layers, layer_costs
from quantport.pytorch.outline import layer_table
from quantport.targets.interface import Build, Request, TensorSpec


class ExportedBuild(Build):
    """Takes and returns the same types as the PyTorch model: quantizing is part of the file."""

    def __init__(self, captured: Program, request: Request) -> None:
        program = captured.exported
        signature = program.graph_signature
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self.request, self.name = request, request.name
        self.examples = [np.array(x.detach().numpy(), order="C") for x in captured.examples]
        self.input_values: list[Tensor] = [values[name] for name in signature.user_inputs]
        names = _input_names(captured.original)
        self.axis_names = _axis_names(names, self.input_values)
        self.inputs = list(map(self._spec, names, self.input_values))
        self.outputs = [
            self._spec(f"output_{index}", values[name])
            for index, name in enumerate(signature.user_outputs)
        ]
        self.float_layers = float_layers(program)
        self.layers, self.layer_table = layer_costs(program), layer_table(program)

    def _spec(self, name: str, value: Tensor) -> TensorSpec:
        return TensorSpec(name, tuple(map(self._size, value.shape)), value.dtype)

    def _size(self, size: Any) -> int | str:
        if not isinstance(size, SymInt) or size.node.expr.is_number:
            return int(size)
        expression = size.node.expr
        symbols = {s: type(s)(self.axis_names.get(s, s.name)) for s in expression.free_symbols}
        return str(expression.xreplace(symbols))


def _input_names(program: ExportedProgram) -> list[str]:
    """The inputs' names as `forward` spells them, if each of its arguments is one tensor."""
    flat = [str(name) for name in program.graph_signature.user_inputs]
    spelled = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    return list(spelled) if len(set(spelled)) == len(flat) else flat


def _axis_names(names: Sequence[str], values: Sequence[Tensor]) -> dict[Any, str]:
    """For each symbolic size, the name of its `Dim`, or else of the first axis that has it."""
    found: dict[Any, str] = {}
    for name, value in zip(names, values, strict=True):
        for axis, size in enumerate(value.shape):
            if isinstance(size, SymInt) and size.node.expr.is_symbol:
                environment = size.node.shape_env
                sources = environment.var_to_sources.get(size.node.expr, ())
                given = (environment.source_name_to_debug_name.get(s.name) for s in sources)
                found.setdefault(size.node.expr, next(filter(None, given), f"{name}_{axis}"))
    return found
