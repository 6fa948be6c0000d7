"""Reads the nodes of an exported graph."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram


def layer_name(node: fx.Node) -> str:
    """The user's name for a node: its module's path, and the call too if it is in their code."""
    stack = node.meta.get("nn_module_stack") or {"": ("", "")}
    path, module_type = list(stack.values())[-1]
    if path and str(module_type).startswith("torch.nn."):
        return path
    return f"{path}.{node.name}".removeprefix(".")


def written_state(program: ExportedProgram) -> dict[str, str]:
    """The buffers and parameters that a call changes, by the node that holds the next value."""
    signature = program.graph_signature
    return {**signature.buffers_to_mutate, **signature.parameters_to_mutate}


def arguments(node: fx.Node) -> list[Any]:
    """A call's arguments in the order of its operator's schema, defaults included."""
    schema = getattr(node.target, "_schema", None)
    rest = schema.arguments[len(node.args) :] if schema else []
    return [*node.args, *(node.kwargs.get(item.name, item.default_value) for item in rest)]
