"""Takes a fused program through Cadence's passes and its memory planner."""

import copy
from typing import Any

from executorch.backends.cadence.aot import compiler, passes, utils
from executorch.backends.cadence.aot.memory_planning import CadenceMemoryPlanning
from executorch.backends.cadence.aot.to_out_var_pass import ToOutVarPass
from torch.export import ExportedProgram

from quantport.pytorch.compat import upstream_change
from quantport.pytorch.exporters.common.pte import Pte, to_edge, to_executorch

# These passes cancel a quantize against the dequantize after it, which loses the quantize's clamp.
_UNFAITHFUL = {"FuseQuantDequantToRequantizePass", "RemoveBranchedQuantDequant"}


def serialize(program: ExportedProgram) -> Pte:
    mode = compiler.CompileMode.DEFAULT
    kept = _faithful(passes.get_passes(mode))
    edge = to_edge(passes.apply_torch_ops_passes(program), dim_order=False)
    edge = edge.transform([lambda module, step=step: step()(module) for step in kept])
    runnable = copy.deepcopy(edge.exported_program())  # before it is given out variants
    planner = CadenceMemoryPlanning(utils.get_default_memory_config(), mode, 0)
    result = to_executorch(edge, memory_planning_pass=planner, to_out_var_pass=ToOutVarPass())
    return Pte(result.buffer, result.executorch_program.execution_plan[0], runnable)


def _faithful(pipeline: list[Any]) -> list[Any]:
    """Insists on finding both passes: one that was renamed would run, and change results."""
    if missing := _UNFAITHFUL - {step.__name__ for step in pipeline}:
        raise upstream_change("executorch", f"a Cadence pass named {min(missing)}, to leave out")
    return [step for step in pipeline if step.__name__ not in _UNFAITHFUL]
