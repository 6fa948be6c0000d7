"""Small questions about, and edits of, an exported FX graph."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from quantport.nodes import arguments


def operator_name(node: Node) -> str:
    """`add` for any overload of `aten.add`; empty for a node that is no call."""
    if node.op != "call_function":
        return ""
    function: Any = getattr(node.target, "overloadpacket", node.target)
    return function.__name__


def argument(node: Node, name: str) -> Any:
    """An operator's argument, by its name in the schema; None if it has no such argument."""
    names = [formal.name for formal in schema_arguments(node)]
    return arguments(node)[names.index(name)] if name in names else None


def schema_arguments(node: Node) -> list[torch.Argument]:
    schema = getattr(node.target, "_schema", None)
    return schema.arguments if schema else []


def first_operand(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point()


def stored(module: GraphModule, node: Node) -> Tensor:
    """The tensor behind a `get_attr` node."""
    return attrgetter(str(node.target))(module)


def add_parameter(module: GraphModule, value: Tensor, user: Node, role: str) -> Node:
    """Stores `value` in the module and returns a node, just before `user`, that reads it."""
    name = f"{user.name}_{role}"
    while hasattr(module, name):
        name += "_"
    module.register_parameter(name, torch.nn.Parameter(value.detach().float()))
    with module.graph.inserting_before(user):
        node = module.graph.get_attr(name)
    node.meta["val"] = user.meta["val"].new_empty(value.shape)
    return node


def add_call(like: Node, target: Any, *args: Any) -> Node:
    """A call just before `like`, in the same layer and with a result of the same shape."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(target, args)
    node.meta.update(like.meta)
    return node
