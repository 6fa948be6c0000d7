"""The steps to a .pte file that the `executorch` and `cadence` targets share.

ExecuTorch is imported late, when the caller has silenced what it logs as it loads.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from quantport.pytorch.compat import schema_of, unchecked_edge_config
from quantport.pytorch.nodes import layer_name


@dataclass(frozen=True)
class Pte:
    data: bytes
    plan: Any  # ExecuTorch's `ExecutionPlan` for `forward`
    program: ExportedProgram  # the graph that the file holds

    @property
    def arena(self) -> int:
        """The bytes of planned memory."""
        return sum(self.plan.non_const_buffer_sizes)

    @property
    def steps(self) -> list[tuple[str, str]]:
        """Each instruction's operator, and its layer where that is known."""
        layers: dict[str, list[str]] = {}
        for node in self.program.graph.nodes:
            if schema := schema_of(node.target):
                name = _operator(schema.name, schema.overload_name)
                layers.setdefault(name, []).append(layer_name(node))
        steps = []
        for instruction in self.plan.chains[0].instructions:
            name = ""
            if (index := getattr(instruction.instr_args, "op_index", None)) is not None:
                name = _operator(
                    self.plan.operators[index].name, self.plan.operators[index].overload
                )
            steps.append((name, layers[name].pop(0) if layers.get(name) else ""))
        return steps


def to_edge(program: ExportedProgram, dim_order: bool = True) -> Any:
    from executorch import exir

    with torch.backends.mkldnn.flags(enabled=False):  # or an LSTM becomes a desktop-only operator
        return exir.to_edge(program, compile_config=unchecked_edge_config(dim_order))


def to_executorch(edge: Any, **options: Any) -> Any:
    """`options` are those of `ExecutorchBackendConfig`."""
    from executorch import exir
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    # Without this pass, state starts as whatever the arena held.
    passes = [InitializedMutableBufferPass([""])]
    return edge.to_executorch(exir.ExecutorchBackendConfig(passes=passes, **options))


def _operator(name: str, overload: str) -> str:
    return f"{name}.{overload}".removesuffix(".")
