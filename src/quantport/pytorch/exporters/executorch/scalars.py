"""Stores each scalar argument of a plan once. The emitter stores it for every call."""

from typing import Any

_SHARED = ("Null", "Bool", "Int", "Double", "IntList")
_LISTS = ("IntList", "TensorList", "OptionalTensorList")  # their items are indices of values


def share_scalars(plan: Any) -> None:
    """Shrinks the file by some 30 bytes an argument, and the runtime's table of values with it."""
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
