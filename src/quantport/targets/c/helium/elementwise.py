"""Integer expressions of each element, and their sums and maxima along the last axes.

A routine computes one run of elements, along which each input is either dense or constant.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.targets.c.epilogue import Epilogue
from quantport.targets.c.expressions import Printer
from quantport.targets.c.helium.expressions import Lanes, Unsupported, Vectorizer
from quantport.targets.c.helium.routine import MAX_ARGUMENTS, WORD, Routine, TooLarge
from quantport.targets.c.integers import LEAST
from quantport.targets.c.kernel import Code, names
from quantport.targets.c.loops import View, nest
from quantport.targets.c.portable import elementwise
from quantport.targets.c.syntax import ctype
from quantport.targets.c.unit import Unit

_SHORTEST_RUN = 6  # elements that repay a call
_TOTAL = "r12"


def map_elements(op: ir.Map, node: ir.Node, unit: Unit) -> Code | None:
    result = node.output
    if op.body.kind == "operand":  # a copy, of whole words
        return None
    axes = (axis for axis in range(result.rank) if _is_run(node, result.shape, axis))
    first = next(axes, result.rank)

    def store(r: Routine, vectorizer: Vectorizer, x: Lanes) -> None:
        r.store(vectorizer.narrowed(x, result.dtype), r.arguments[-1], 0, result.dtype, 32)
        r.arguments[-1].move(WORD * result.dtype.itemsize)

    run = _Run(op.body, node, result.shape, first)
    if not run.write(store):
        return None
    # It reads and writes in the portable kernel's order, so may overlap its inputs as that does.
    body = run.calls(unit, lambda call, output: f"{call(f'&{output}')};")
    return replace(elementwise.map_elements(op, node, unit), body=body)


def reduce(op: ir.Reduce, node: ir.Node, unit: Unit) -> Code | None:
    domain = np.broadcast_shapes(*(x.shape for x in node.inputs))
    first = op.axes[0]
    if op.kind == "argmax" or math.prod(node.output.shape[first:]) > 1:
        return None

    def gather(r: Routine, vectorizer: Vectorizer, x: Lanes) -> None:
        r.emit("vaddva.s32" if op.kind == "sum" else "vmaxv.s32", _TOTAL, vectorizer.plain(x))

    run = _Run(op.body, node, domain, first)
    run.r.set(_TOTAL, 0 if op.kind == "sum" else LEAST)
    if not (_is_run(node, domain, first) and run.write(gather)):
        return None
    run.r.access("str", [_TOTAL], run.r.arguments[-1], 0)
    value = f"({ctype(node.output.dtype)})total"
    value = Epilogue.of(node).apply("total") if op.kind == "sum" else value
    body = run.calls(unit, lambda call, output: f"{call('&total')};\n{output} = {value};")
    return Code(op.kind, f"int32_t total = 0;\n{body}", run.printer.constants)


def _is_run(node: ir.Node, domain: ir.Shape, first: int) -> bool:
    return all(math.prod(x.shape[first:]) in (1, math.prod(domain[first:])) for x in node.inputs)


class _Run:
    """A routine of (inputs, tables, output) over the axes from `first` on, and the loops around."""

    def __init__(self, body: ir.Expr, node: ir.Node, domain: ir.Shape, first: int) -> None:
        self.node, self.domain, self.first = node, domain, first
        self.printer = Printer(body)
        self.arguments = len(node.inputs) + len(self.printer.tables) + 1
        self.r = Routine(min(self.arguments, MAX_ARGUMENTS), reserved=["r11", _TOTAL, "lr"])

    def write(self, consume: Callable[[Routine, Vectorizer, Lanes], None]) -> bool:
        """False if a routine cannot do it, or would not pay."""
        r, inputs, length = self.r, self.node.inputs, math.prod(self.domain[self.first :])
        if self.arguments > MAX_ARGUMENTS or length < _SHORTEST_RUN:
            return False
        dense = [math.prod(x.shape[self.first :]) > 1 for x in inputs]

        def operand(index: int) -> str:
            place = r.arguments[index], 0, inputs[index].dtype
            return r.load(*place, 32) if dense[index] else r.broadcast(*place)

        tables = dict(zip(self.printer.tables, r.arguments[len(inputs) :], strict=False))
        vectorizer = Vectorizer(r, operand, tables)
        try:
            with r.each_word_lane(length):
                consume(r, vectorizer, vectorizer.value(self.printer.body))
                for pointer, x, moves in zip(r.arguments, inputs, dense, strict=False):
                    pointer.move(WORD * x.dtype.itemsize * moves)
        except (Unsupported, TooLarge):
            return False
        return True

    def calls(self, unit: Unit, statements: Callable[[Callable[[str], str], View], str]) -> str:
        """`statements` is given the call, less its last argument, and the run's first output."""
        node, function = self.node, self.r.define(unit, "lanes")

        def row(views: list[View]) -> str:
            arguments = [*(f"&{view}" for view in views[:-1]), *self.printer.tables.values()]
            return statements(
                lambda last: f"{function}({', '.join([*arguments, last])})", views[-1]
            )

        arrays = [*names("input", node.inputs), "output"]
        views = list(map(View.dense, arrays, (x.shape for x in (*node.inputs, node.output))))
        outer = self.domain[: self.first] + (1,) * (len(self.domain) - self.first)
        return nest(outer, views, row)
