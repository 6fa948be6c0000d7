"""Finds attention masks and masked scores, which no integer range could hold."""

from torch import Tensor
from torch.fx import Graph, Node

from quantport.pytorch import operators
from quantport.pytorch.nodes import first_operand, is_float, operator_name
from quantport.pytorch.quantization.graphs import stored

_MASKING_VALUE = -1e4  # the least negative mask value in common use
FAR_BELOW = -1e6  # a lower fill value is a mask, even if no softmax reads it
_CARRIERS = (
    operators.SELECTING
    | operators.JOINING
    | operators.CASTS
    | operators.ARITHMETIC
    | operators.MASK_MAKING
)


def filled_nodes(graph: Graph) -> set[Node]:
    """The nodes that hold a huge negative fill among their values, such as masked logits."""
    found: set[Node] = set()
    for node in graph.nodes:
        name = operator_name(node)
        fills = name in operators.MASK_MAKING and _least_number(node) <= FAR_BELOW
        carries = name in _CARRIERS or name in ("log_softmax", "_log_softmax")
        if fills or (carries and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def masked_nodes(graph: Graph) -> set[Node]:
    """The nodes that carry a hugely negative constant into a softmax."""
    todo = [first_operand(node) for node in graph.nodes if operator_name(node) in operators.SOFTMAX]
    if not todo:
        return set()
    carrying: set[Node] = set()
    for node in graph.nodes:
        if node.op == "get_attr" and is_float(node):
            value = stored(graph.owning_module, node)
            if isinstance(value, Tensor) and (value <= _MASKING_VALUE).any():
                carrying.add(node)
        elif operator_name(node) in _CARRIERS:
            masks = is_float(node) and _least_number(node) <= _MASKING_VALUE
            if masks or not carrying.isdisjoint(node.all_input_nodes):
                carrying.add(node)
    found = set()
    while todo:
        node = todo.pop()
        if node in carrying and node not in found:
            found.add(node)
            todo += node.all_input_nodes
    return found


def _least_number(node: Node) -> float:
    return min((x for x in node.args if isinstance(x, int | float)), default=0)
