"""Finds attention masks and masked scores, which no integer range could hold."""

from torch import Tensor
from torch.fx import Graph, Node

from quantport.quantization import operators
from quantport.quantization.graphs import first_operand, is_float, operator_name, stored

_MASKING_VALUE = -1e4  # the mildest that is in common use
_CARRIERS = (
    operators.SELECTING
    | operators.JOINING
    | operators.CASTS
    | operators.ARITHMETIC
    | operators.MASK_MAKING
)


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
            numbers = [x for x in node.args if isinstance(x, int | float)]
            masks = is_float(node) and min(numbers, default=0) <= _MASKING_VALUE
            if masks or not carrying.isdisjoint(node.all_input_nodes):
                carrying.add(node)
    found = set()
    while todo:
        node = todo.pop()
        if node in carrying and node not in found:
            found.add(node)
            todo += node.all_input_nodes
    return found
