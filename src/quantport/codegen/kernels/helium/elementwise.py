"""Integer expressions of each element, and their sums and maxima along the last axes.

A routine computes rows of runs. Along a run, and from row to row, each input is either dense or
constant. Loops in C cover any axes that are left.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.expressions import Printer
from quantport.codegen.integers import LEAST
from quantport.codegen.kernel import Code, names
from quantport.codegen.kernels.helium.expressions import Lanes, Unsupported, Vectorizer
from quantport.codegen.kernels.helium.routine import MAX_ARGUMENTS, WORD, Routine, TooLarge
from quantport.codegen.kernels.portable import elementwise
from quantport.codegen.loops import View, nest
from quantport.codegen.syntax import ctype
from quantport.codegen.unit import Unit

_FEWEST_IN_A_CALL, _FEWEST_IN_A_RUN = 6, 3  # elements that repay starting it
_TOTAL = "r12"


def map_elements(op: ir.Map, node: ir.Node, unit: Unit) -> Code | None:
    result = node.output
    if op.body.kind == "operand":  # a copy, of whole words
        return None

    def store(r: Routine, vectorizer: Vectorizer, x: Lanes) -> None:
        r.store(vectorizer.narrowed(x, result.dtype), r.arguments[-1], 0, result.dtype, 32)

    run = _first_even_axis(node, result.shape, result.rank)
    rows = _Rows(op.body, node, result.shape, _first_even_axis(node, result.shape, run), run)
    if not rows.write(store):
        return None
    # It reads and writes in the portable kernel's order, so may overlap its inputs as that does.
    body = rows.calls(unit, lambda call, output: f"{call(f'&{output}')};")
    return replace(elementwise.map_elements(op, node, unit), body=body)


def reduce(op: ir.Reduce, node: ir.Node, unit: Unit) -> Code | None:
    domain, run = np.broadcast_shapes(*(x.shape for x in node.inputs)), op.axes[0]
    along_a_run = _first_even_axis(node, domain, len(domain)) <= run
    if op.kind == "argmax" or math.prod(node.output.shape[run:]) > 1 or not along_a_run:
        return None

    def gather(r: Routine, vectorizer: Vectorizer, x: Lanes) -> None:
        r.emit("vaddva.s32" if op.kind == "sum" else "vmaxv.s32", _TOTAL, vectorizer.plain(x))

    rows = _Rows(op.body, node, domain, run, run)
    rows.r.set(_TOTAL, 0 if op.kind == "sum" else LEAST)
    if not rows.write(gather):
        return None
    rows.r.access("str", [_TOTAL], rows.r.arguments[-1], 0)
    value = f"({ctype(node.output.dtype)})total"
    value = Epilogue.of(node).apply("total") if op.kind == "sum" else value
    body = rows.calls(unit, lambda call, output: f"{call('&total')};\n{output} = {value};")
    return Code(op.kind, f"int32_t total = 0;\n{body}", rows.printer.constants)


def _first_even_axis(node: ir.Node, domain: ir.Shape, end: int) -> int:
    """From it up to `end`, each input has either all of the domain's axes or none."""
    return next(
        axis
        for axis in range(end + 1)
        if all(
            math.prod(x.shape[axis:end]) in (1, math.prod(domain[axis:end])) for x in node.inputs
        )
    )


class _Rows:
    """A routine of (inputs, tables, output). Its rows start at axis `first`, its runs at `run`."""

    def __init__(self, body: ir.Expr, node: ir.Node, domain: ir.Shape, first: int, run: int):
        self.node, self.domain, self.first, self.run = node, domain, first, run
        self.printer = Printer(body)
        by_content = {data.tobytes(): name for name, data in self.printer.constants.items()}
        self.tables = {expr: by_content[expr.detail.tobytes()] for expr in self.printer.tables}
        self.table_names = list(by_content.values())
        self.arguments = len(node.inputs) + len(self.table_names) + 1
        self.r = Routine(min(self.arguments, MAX_ARGUMENTS), reserved=["r11", _TOTAL, "lr"])

    def write(self, consume: Callable[[Routine, Vectorizer, Lanes], None]) -> bool:
        """False if a routine cannot do it, or would not pay."""
        r, inputs = self.r, self.node.inputs
        count, length = self.sizes(self.domain)
        too_short = length < _FEWEST_IN_A_RUN or count * length < _FEWEST_IN_A_CALL
        if self.arguments > MAX_ARGUMENTS or too_short:
            return False
        arrays = [*zip(r.arguments, inputs, strict=False), (r.arguments[-1], self.node.output)]
        pointers = dict(zip(self.table_names, r.arguments[len(inputs) :], strict=False))

        def operand(index: int) -> str:
            at, x = arrays[index]
            dense = self.sizes(x.shape)[1] > 1
            return r.load(at, 0, x.dtype, 32) if dense else r.broadcast(at, 0, x.dtype)

        vectorizer = Vectorizer(r, operand, {e: pointers[name] for e, name in self.tables.items()})
        try:
            for _ in r.repeat(count, r.register() if count > 1 else None):
                with r.each_word_lane(length):
                    consume(r, vectorizer, vectorizer.value(self.printer.body))
                    for at, x in arrays:
                        at.move(WORD * x.dtype.itemsize * (self.sizes(x.shape)[1] > 1))
                for at, x in arrays:
                    rows, run = self.sizes(x.shape)
                    passed = (run + -run % WORD) * (run > 1)
                    at.move((run * (rows > 1) - passed) * x.dtype.itemsize)
        except (Unsupported, TooLarge):
            return False
        return True

    def sizes(self, shape: ir.Shape) -> tuple[int, int]:
        """How many rows it has, and elements in a run."""
        return math.prod(shape[self.first : self.run]), math.prod(shape[self.run :])

    def calls(self, unit: Unit, statements: Callable[[Callable[[str], str], View], str]) -> str:
        """`statements` is given the call, less its last argument, and the first output."""
        node, function = self.node, self.r.define(unit, "lanes")

        def each(views: list[View]) -> str:
            arguments = ", ".join([*(f"&{view}" for view in views[:-1]), *self.table_names])
            return statements(lambda last: f"{function}({arguments}, {last})", views[-1])

        arrays = [*names("input", node.inputs), "output"]
        views = list(map(View.dense, arrays, (x.shape for x in (*node.inputs, node.output))))
        outer = self.domain[: self.first] + (1,) * (len(self.domain) - self.first)
        return nest(outer, views, each)
