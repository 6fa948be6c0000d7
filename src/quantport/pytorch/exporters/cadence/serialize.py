"""Takes a fused program through Cadence's passes and its memory planner."""

import copy
from dataclasses import dataclass

import torch
from executorch import exir
from executorch.backends.cadence.aot import compiler, passes, utils
from executorch.backends.cadence.aot.memory_planning import CadenceMemoryPlanning
from executorch.backends.cadence.aot.to_out_var_pass import ToOutVarPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram

from quantport.pytorch.compat import unchecked_edge_config

# These cancel a quantize against the dequantize after it, and with it the clamp that it applies.
_UNFAITHFUL = ("FuseQuantDequantToRequantizePass", "RemoveBranchedQuantDequant")


@dataclass(frozen=True)
class Pte:
    data: bytes
    arena: int  # bytes of planned memory
    program: ExportedProgram  # the graph that the file holds, before it is given out variants


def serialize(program: ExportedProgram) -> Pte:
    mode = compiler.CompileMode.DEFAULT
    kept = [step for step in passes.get_passes(mode) if step.__name__ not in _UNFAITHFUL]
    unchecked = unchecked_edge_config(dim_order=False)
    with torch.backends.mkldnn.flags(enabled=False):  # or an LSTM becomes a desktop-only operator
        edge = exir.to_edge(passes.apply_torch_ops_passes(program), compile_config=unchecked)
    edge = edge.transform([lambda module, step=step: step()(module) for step in kept])
    final = copy.deepcopy(edge.exported_program())
    config = exir.ExecutorchBackendConfig(
        passes=[InitializedMutableBufferPass([""])],  # or state starts as whatever the arena held
        memory_planning_pass=CadenceMemoryPlanning(utils.get_default_memory_config(), mode, 0),
        to_out_var_pass=ToOutVarPass(),
    )
    result = edge.to_executorch(config)
    plan = result.executorch_program.execution_plan[0]
    return Pte(result.buffer, sum(plan.non_const_buffer_sizes), final)
