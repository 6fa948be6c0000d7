"""Normalizes a graph, so that a computation is quantized alike however it was written."""

import torch
from torch.fx import Graph, Node

from quantport.pytorch import operators
from quantport.pytorch.compat import schema_of
from quantport.pytorch.nodes import (
    argument,
    first_operand,
    is_state_update,
    operator_name,
    schema_arguments,
)

aten = torch.ops.aten


def simplify(graph: Graph) -> list[Node]:
    """Drops calls that do nothing and makes in-place calls plain.

    Returns the writes that must stay in place, since a view or a later call sees them.
    """
    for node in list(graph.nodes):
        if operator_name(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif _does_nothing(node):
            node.replace_all_uses_with(first_operand(node))
            graph.erase_node(node)
        elif node.target is aten.view.default:
            node.target = aten.reshape.default  # holds for any layout of the input
    order = {node: index for index, node in enumerate(graph.nodes)}
    writes = [node for node in graph.nodes if _writes(node) and not _counts_batches(node)]
    return [node for node in writes if not _make_plain(node, order)]


def _does_nothing(node: Node) -> bool:
    name = operator_name(node).removesuffix("_")
    if name in operators.DROPOUTS:
        return not argument(node, "train") or argument(node, "p") == 0
    if name in operators.CASTS:
        return node.meta["val"].dtype == first_operand(node).meta["val"].dtype
    return name in ("detach", "alias")


def _writes(node: Node) -> bool:
    alias = next((formal.alias_info for formal in schema_arguments(node.target)), None)
    return alias is not None and alias.is_write


def _counts_batches(node: Node) -> bool:
    """Whether the node updates a batch norm's counter. Folding the norm removes that write."""
    return str(first_operand(node).target).endswith("num_batches_tracked")


def _is_view(node: Node) -> bool:
    if operator_name(node) == "getitem":
        return _is_view(first_operand(node))
    return any(formal.alias_info for formal in schema_arguments(node.target)[:1])


def _make_plain(node: Node, order: dict[Node, int]) -> bool:
    base = first_operand(node)
    while _is_view(base):
        base = first_operand(base)
    aliases = [base]
    for alias in aliases:
        readers = [user for user in alias.users if operator_name(user) not in operators.SHAPE_ONLY]
        if any(order[user] > order[node] for user in readers):
            return False
        aliases += [
            user
            for user in alias.users
            if user is not node and _is_view(user) and first_operand(user) is alias
        ]
    if is_state_update(node):
        return True
    packet = getattr(aten, operator_name(node).removesuffix("_"), None)
    plain = getattr(packet, schema_of(node.target).overload_name or "default", None)
    if plain is None or base.op == "get_attr":
        return False
    node.target = plain
    return True
