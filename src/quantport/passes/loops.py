"""Keeps a loop from storing more of its steps than the rest of the graph reads."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.passes.rewriting import Pass, remove_dead_nodes


def optimize_loops(graph: ir.Graph, optimize_body: Pass) -> ir.Graph:
    graph = remove_dead_nodes(graph)
    for node in graph.nodes:
        if isinstance(node.op, ir.Scan):
            loop = _Loop(graph, node, node.op)
            loop.absorb_maps()
            loop.carry_last_rows()
            graph = loop.finish(optimize_body)
    return graph


class _Loop:
    """A scan's results, as the graph's tensor and the body's tensor that fills it."""

    def __init__(self, graph: ir.Graph, node: ir.Node, op: ir.Scan) -> None:
        self.graph, self.node, self.op = graph, node, op
        self.readers = graph.readers()
        self.body = replace(op.body, nodes=list(op.body.nodes))
        results = list(zip(node.outputs, op.body.sinks, strict=True))
        self.carried, self.rows = dict(results[: op.carried]), dict(results[op.carried :])
        self.replaced: dict[ir.Node, list[ir.Node]] = {}

    def absorb_maps(self) -> None:
        """map(f, scan(step)) = scan(f after step)."""
        for sequence, row in list(self.rows.items()):
            for reader in self.readers[sequence]:
                if isinstance(reader.op, ir.Map) and reader.inputs == (sequence,):
                    inner = self.body.add(reader.op, row, layer=reader.layer)
                    self.rows[reader.output], self.replaced[reader] = inner.output, []

    def carry_last_rows(self) -> None:
        """scan(step)[-1] is a value that the loop carries."""
        for sequence, row in self.rows.items():
            origins = np.arange(sequence.size).reshape(sequence.shape)
            for reader in self._selections(
                sequence, origins, origins[0 if self.op.reverse else -1]
            ):
                last = ir.Tensor(*row.type)
                self.carried[last] = row
                reshape = ir.Reshape(reader.output.shape)
                self.replaced[reader] = [replace(reader, op=reshape, inputs=(last,))]

    def finish(self, optimize_body: Pass) -> ir.Graph:
        """The graph with the new loop, which leaves out the rows that nothing reads."""
        nodes = [new for node in self.graph.nodes for new in self.replaced.get(node, [node])]
        others = remove_dead_nodes(replace(self.graph, nodes=nodes))
        read = {*others.sinks, *others.readers()}
        results = self.carried | {x: row for x, row in self.rows.items() if x in read}

        count = self.op.carried
        added = list(self.carried)[count:]
        starts = [ir.Tensor.constant(np.zeros(*x.type)) for x in added]
        ports = self.body.inputs
        inputs = ports[:count] + [ir.Port(ir.Tensor(*x.type)) for x in added] + ports[count:]
        body = replace(self.body, inputs=inputs, outputs=list(map(ir.Port, results.values())))
        loop = ir.Node(
            replace(self.op, body=optimize_body(body), carried=len(self.carried)),
            (*self.node.inputs[:count], *starts, *self.node.inputs[count:]),
            tuple(results),
            self.node.layer,
        )
        return replace(self.graph, nodes=[loop if node is self.node else node for node in nodes])

    def _selections(
        self, x: ir.Tensor, origins: np.ndarray, wanted: np.ndarray
    ) -> Iterator[ir.Node]:
        """The nodes that end up with the `wanted` elements of `x`, by only moving them."""
        for reader in self.readers[x]:
            if isinstance(reader.op, ir.Reshape | ir.Transpose | ir.Slice):
                picked = reader.op.evaluate(origins)
                if np.array_equal(picked.ravel(), wanted.ravel()):
                    yield reader
                else:
                    yield from self._selections(reader.output, picked, wanted)
