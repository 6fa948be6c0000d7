"""Takes a program through ExecuTorch's exporter."""

from typing import Any

from torch.export import ExportedProgram

from quantport.pytorch.compat import mutable_data, serialize_pte
from quantport.pytorch.exporters.common.pte import Pte, to_edge, to_executorch

_SHARED = ("Null", "Bool", "Int", "Double", "IntList")
_LISTS = ("IntList", "TensorList", "OptionalTensorList")  # their items are indices of values


def serialize(program: ExportedProgram) -> Pte:
    result = to_executorch(to_edge(program))
    plan = result.executorch_program.execution_plan[0]
    _share_scalars(plan)
    data = serialize_pte(result.executorch_program, mutable_data(result))
    return Pte(data, plan, result.exported_program())


def _share_scalars(plan: Any) -> None:
    """Stores each scalar argument once, where the emitter stores it for every call.

    This saves some 30 bytes of the file for each argument, and shrinks the runtime's value table.
    """
    calls = [step.instr_args for chain in plan.chains for step in chain.instructions]
    if not all(type(call).__name__ == "KernelCall" for call in calls):
        return  # control flow assigns to scalars
    written = {*plan.inputs, *(call.args[-1] for call in calls)}  # a call's result comes last
    first: dict[Any, int] = {}
    values: list[Any] = []
    moved = {-1: -1}  # -1 stands for a missing tensor
    for index, value in enumerate(plan.values):
        kind = type(value.val).__name__
        if kind in _LISTS:  # a list comes after its items
            value.val.items = [moved[item] for item in value.val.items]
        is_shared = kind in _SHARED and index not in written
        key = repr(value.val) if is_shared else index
        if key not in first:
            first[key] = len(values)
            values.append(value)
        moved[index] = first[key]
    plan.values = values
    for owner in (plan, *plan.chains):
        owner.inputs = [moved[index] for index in owner.inputs]
        owner.outputs = [moved[index] for index in owner.outputs]
    for call in calls:
        call.args = [moved[index] for index in call.args]
