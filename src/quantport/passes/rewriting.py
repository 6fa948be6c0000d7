"""What the passes share: replacing one node at a time, and dropping what nothing reads."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import wraps

from quantport import ir

Pass = Callable[[ir.Graph], ir.Graph]


class Context:
    """The rewritten graph, up to the node in hand."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = replace(graph, nodes=[])
        self.producers: dict[ir.Tensor, ir.Node] = {}
        self.reads = Counter([*graph.sinks, *(x for node in graph.nodes for x in node.inputs)])

    def sole_producer(self, x: ir.Tensor) -> ir.Node | None:
        """The node that writes `x`, if only one node reads it."""
        return self.producers.get(x) if self.reads[x] <= 1 else None

    def add(self, op: ir.Op, x: ir.Tensor, layer: str) -> ir.Tensor:
        node = self.graph.add(op, x, layer=layer)
        self.producers[node.output] = node
        return node.output


def rewrite(rule: Callable[[ir.Node, Context], ir.Node | None]) -> Pass:
    """Makes a pass of a rule, which may return another node that writes the same tensors."""

    @wraps(rule)
    def run(graph: ir.Graph) -> ir.Graph:
        context = Context(graph)
        for node in graph.nodes:
            while better := rule(node, context):
                node = better
            context.graph.nodes.append(node)
            context.producers.update(dict.fromkeys(node.outputs, node))
        return context.graph

    return run


def remove_dead_nodes(graph: ir.Graph) -> ir.Graph:
    needed, nodes = set(graph.sinks), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    return replace(graph, nodes=nodes[::-1])
