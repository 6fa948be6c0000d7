"""Takes a program through ExecuTorch's exporter."""

from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from quantport.pytorch import compat
from quantport.pytorch.exporters.executorch.scalars import share_scalars
from quantport.pytorch.nodes import layer_name


@dataclass(frozen=True)
class Pte:
    data: bytes
    arena: int  # bytes of planned memory
    steps: list[tuple[str, str]]  # each instruction's operator, and its layer where that is known


def serialize(program: ExportedProgram) -> Pte:
    # Imported late, when the caller has silenced what ExecuTorch logs as it loads.
    from executorch import exir
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    with torch.backends.mkldnn.flags(enabled=False):  # or an LSTM becomes a desktop-only operator
        edge = exir.to_edge(program, compile_config=compat.unchecked_edge_config())
    # Without this pass, state starts as whatever the arena held.
    initialize = InitializedMutableBufferPass([""])
    result = edge.to_executorch(exir.ExecutorchBackendConfig(passes=[initialize]))
    plan = result.executorch_program.execution_plan[0]
    share_scalars(plan)
    data = compat.serialize_pte(result.executorch_program, compat.mutable_data(result))

    layers: dict[str, list[str]] = {}
    for node in result.exported_program().graph.nodes:
        if schema := compat.schema_of(node.target):
            layers.setdefault(_name(schema.name, schema.overload_name), []).append(layer_name(node))
    steps = []
    for instruction in plan.chains[0].instructions:
        name = ""
        if (index := getattr(instruction.instr_args, "op_index", None)) is not None:
            name = _name(plan.operators[index].name, plan.operators[index].overload)
        steps.append((name, layers[name].pop(0) if layers.get(name) else ""))
    return Pte(data, sum(plan.non_const_buffer_sizes), steps)


def _name(operator: str, overload: str) -> str:
    return f"{operator}.{overload}".removesuffix(".")
