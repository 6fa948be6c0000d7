"""Applies rules to a graph until none matches. Every rule keeps each result, bit for bit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from quantport import ir
from quantport.errors import QuantportError

# A rule returns what replaces the operator or the expression, or None to leave it.
OperatorRules = Mapping[type, Sequence[Callable[..., ir.Tensor | None]]]
ExpressionRule = Callable[[ir.Expr, "Ranges"], ir.Expr | None]
Range = tuple[int, int]


class Rewriter:
    """Builds a graph. What a rule adds is itself subject to the rules."""

    def __init__(self, rules: OperatorRules) -> None:
        self.rules, self.graph, self.layer = rules, ir.Graph(), ""

    def refusal(self, cause: str, way_out: str) -> QuantportError:
        return QuantportError(f"layer {self.layer!r}: {cause}. {way_out}.")

    def add(self, op: ir.Op, *inputs: ir.Tensor) -> ir.Tensor:
        data = [x.data for x in inputs if x.data is not None]
        if len(data) == len(inputs):
            return ir.Tensor.constant(op.results(data)[0])
        for rule in (*self.rules.get(type(op), ()), *self.rules.get(ir.Op, ())):
            if result := rule(self, op, *inputs):
                return result
        return self.graph.add(op, *inputs, layer=self.layer).output

    def map(self, body: Callable[..., ir.Expr], *inputs: ir.Tensor) -> ir.Tensor:
        operands = (ir.operand(index, x.dtype) for index, x in enumerate(inputs))
        return self.add(ir.Map(body(*operands)), *inputs)

    def reduce(self, op: ir.Reduce, x: ir.Tensor, axis: int) -> ir.Tensor:
        return self.add(ir.Reduce(op.kind, (axis,), ir.operand(0, x.dtype)), x)

    def reshape(self, x: ir.Tensor, shape: Sequence[int]) -> ir.Tensor:
        return x if x.shape == tuple(shape) else self.add(ir.Reshape(tuple(shape)), x)

    def around(self, x: ir.Tensor, first: int, last: int | None = None) -> ir.Tensor:
        """`x` with three axes: the middle one is axis `first`, merged with those up to `last`."""
        end = (first if last is None else last) + 1
        parts = x.shape[:first], x.shape[first:end], x.shape[end:]
        return self.reshape(x, [math.prod(part) for part in parts])

    def slice(self, x: ir.Tensor, axis: int, kept: range) -> ir.Tensor:
        if kept == range(x.shape[axis]):
            return x
        ranges = (kept if index == axis else range(size) for index, size in enumerate(x.shape))
        return self.add(ir.Slice(tuple(ranges)), x)

    def concat(self, parts: Sequence[ir.Tensor], axis: int) -> ir.Tensor:
        return parts[0] if len(parts) == 1 else self.add(ir.Concat(axis), *parts)

    def inline(self, graph: ir.Graph, sources: Sequence[ir.Tensor]) -> list[ir.Tensor]:
        """Adds the graph's nodes, reading `sources`, and returns its sinks."""
        new = dict(zip(graph.sources, sources, strict=True))
        for node in graph.nodes:
            self.layer = node.layer or self.layer
            inputs = [new.get(x, x) for x in node.inputs]
            if isinstance(node.op, ir.Scan):
                new.update(zip(node.outputs, self._unroll(node.op, inputs), strict=True))
            else:
                new[node.output] = self.add(node.op, *inputs)
        return [new.get(x, x) for x in graph.sinks]

    def _unroll(self, scan: ir.Scan, inputs: list[ir.Tensor]) -> list[ir.Tensor]:
        carried, sequences = inputs[: scan.carried], inputs[scan.carried :]
        direction, rows = -1 if scan.reverse else 1, []
        for step in range(sequences[0].shape[0])[::direction]:
            at = range(step, step + 1)
            given = [self.reshape(self.slice(x, 0, at), x.shape[1:]) for x in sequences]
            returned = self.inline(scan.body, carried + given)
            carried = returned[: scan.carried]
            rows.append([self.reshape(x, (1, *x.shape)) for x in returned[scan.carried :]])
        columns = zip(*rows[::direction], strict=True)
        return carried + [self.concat(column, 0) for column in columns]


def result_shape(op: ir.Op, *inputs: ir.Tensor) -> ir.Shape:
    return op.result_types(inputs)[0].shape


def rewrite_operators(graph: ir.Graph, rules: OperatorRules) -> ir.Graph:
    """Unrolls loops too."""
    rewriter = Rewriter(rules)
    sinks = rewriter.inline(graph, graph.sources)
    outputs = [replace(port, tensor=x) for port, x in zip(graph.outputs, sinks, strict=True)]
    return ir.Graph(graph.inputs, outputs, rewriter.graph.nodes)


class Ranges(dict[ir.Expr, Range]):
    """Bounds on each integer subexpression of one `Map`, worked out when first asked for."""

    def __init__(self, operands: Sequence[Range]) -> None:
        self.operands = operands

    def __missing__(self, expr: ir.Expr) -> Range:
        least, most = _limits(expr.dtype)
        if expr.kind == "operand":
            ends = np.array(self.operands[expr.detail])
        elif expr.kind in ("lookup", "interpolate"):
            ends = expr.detail.astype(np.int64) << (7 if expr.kind == "interpolate" else 0)
        elif expr.kind == "leading_zeros":
            ends = np.array([0, 32])
        elif ir.FLOAT32 in (x.dtype for x in (expr, *expr.args)):
            ends = np.array([least, most])
        else:  # the rest are monotonic in each argument, so their extremes lie at the corners
            corners = list(np.array(list(product(*(self[arg] for arg in expr.args)))).T)
            if expr.kind in ("shift_left", "shift_right", "round_shift"):
                corners[1] = corners[1].clip(0, 31)
            ends = np.array(ir.PRIMITIVES[expr.kind].meaning(expr, *corners))
        low, high = np.clip(np.array([ends.min(), ends.max()], np.int64), least, most).tolist()
        return self.setdefault(expr, (low, high))


def _limits(dtype: np.dtype) -> Range:
    return ir.limits(ir.INT32 if dtype == ir.FLOAT32 else dtype)


def rewrite_expressions(graph: ir.Graph, *rules: ExpressionRule) -> ir.Graph:
    """Rewrites the body of each `Map`, from its operands up."""
    known: dict[ir.Tensor, Range] = {}

    def range_of(x: ir.Tensor) -> Range:
        if x.data is None or x.dtype == ir.FLOAT32:
            return known.get(x, _limits(x.dtype))
        return int(x.data.min()), int(x.data.max())

    nodes = []
    for node in graph.nodes:
        op, x = node.op, node.inputs[0]
        if isinstance(op, ir.Map):
            ranges = Ranges([range_of(x) for x in node.inputs])
            node = replace(node, op=ir.Map(_rewritten(op.body, rules, ranges)))
            if op.body.dtype != ir.FLOAT32:
                known[node.output] = ranges[op.body]
        elif isinstance(op, ir.Conv) and not op.rescale:
            known[node.output] = -op.bound(x.dtype), op.bound(x.dtype)
        elif isinstance(op, ir.Reshape | ir.Transpose | ir.Slice):
            known[node.output] = range_of(x)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _rewritten(body: ir.Expr, rules: Sequence[ExpressionRule], ranges: Ranges) -> ir.Expr:
    done: dict[ir.Expr, ir.Expr] = {}

    def visit(expr: ir.Expr) -> ir.Expr:
        if expr not in done:
            args = tuple(map(visit, expr.args))
            new = expr if args == expr.args else replace(expr, args=args)
            better = next(filter(None, (rule(new, ranges) for rule in rules)), None)
            result = visit(better) if better else new
            done[expr] = done[result] = result
        return done[expr]

    return visit(body)
