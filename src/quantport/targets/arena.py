"""Describes a memory plan for the report."""

from itertools import accumulate
from typing import Any

from quantport import ir
from quantport.codegen.memory import storage
from quantport.codegen.plan import Plan
from quantport.targets.interface import Buffer


def buffers_of(plan: Plan) -> list[Buffer]:
    """For a build whose steps are the graph's nodes, but for its reshapes."""
    graph, owners = plan.graph, storage(plan.graph)
    roles: dict[Any, tuple[str, Any]] = {
        x: (node.layer, "activation") for node in graph.nodes for x in node.outputs
    }
    roles |= {node: (node.layer, "scratch") for node in graph.nodes}
    for kind, ports in ("output", graph.outputs), ("input", graph.inputs):
        roles |= {owners.get(port.tensor, port.tensor): (port.name, kind) for port in ports}
    roles |= {state.current: ("state", "state") for state in graph.states}
    begun = list(accumulate((not isinstance(n.op, ir.Reshape) for n in graph.nodes), initial=0))

    def step(time: int) -> int:
        return max(begun[min(time, len(graph.nodes))] - 1, 0)

    return [
        Buffer(*roles[holder], span.offset, span.size, step(span.first), step(span.last))
        for holder, span in plan.arena.spans.items()
        if holder not in owners and span.size
    ]
