"""Integer expressions of each element, and their sums and maxima along the last axes.

A routine computes rows of runs. Along a run, and from row to row, each input is either dense or
constant. Loops in C cover any axes that are left. The loop of an int8 addition is:

    vldrb.s32    a, [input0], #4
    vmul.i32     a, a, factor0
    vldrb.s32    b, [input1], #4
    vmla.s32     a, b, factor1
    vadd.i32     a, a, offset
    vqrshrnb.s32 a, a, #16
    vqrshrnb.s16 a, a, #5
    vstrb.32     a, [output], #4
    letp         lr, loop
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.codegen.asm.helium import MAX_ARGUMENTS, WORD, HeliumRoutine
from quantport.codegen.asm.routine import DoesNotFit
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.expressions import Printer
from quantport.codegen.integers import LEAST
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.kernels.helium.expressions import Lanes, Unsupported, Vectorizer
from quantport.codegen.kernels.portable import elementwise
from quantport.codegen.loops import View, nest
from quantport.codegen.rows import Rows, crop
from quantport.codegen.syntax import ctype
from quantport.codegen.unit import Unit

_FEWEST_IN_A_CALL, _FEWEST_IN_A_RUN = 6, 3  # elements that repay starting it
_TOTAL = "r12"


def map_elements(op: ir.Map, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    def store(asm: HeliumRoutine, vectorizer: Vectorizer, x: Lanes) -> None:
        dtype = node.output.dtype
        asm.store(vectorizer.narrowed(x, dtype), asm.arguments[-1], 0, dtype, 32)

    def vectorized(part: ir.Node) -> "VectorLoop | None":
        run = _first_even_axis(part, part.output.shape, part.output.rank)
        first = _first_even_axis(part, part.output.shape, run)
        loop = VectorLoop(op.body, part, part.output.shape, first, run)
        return loop if loop.write(store) else None

    def body(unit: Unit, loop: VectorLoop) -> str:
        return loop.calls(unit, lambda call, output: f"{call(f'&{output}')};")

    if op.body.kind != "operand":  # a copy is faster by words
        # It reads and writes in the portable kernel's order, so it may overlap as that does.
        yield from _in_place_of(elementwise.map_elements(op, node, terms), node, vectorized, body)


def reduce(op: ir.Reduce, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    def take(asm: HeliumRoutine, vectorizer: Vectorizer, x: Lanes) -> None:
        asm.emit("vaddva.s32" if op.kind == "sum" else "vmaxv.s32", _TOTAL, vectorizer.plain(x))

    def vectorized(part: ir.Node) -> "VectorLoop | None":
        domain, run = np.broadcast_shapes(*(x.shape for x in part.inputs)), op.axes[0]
        if (
            math.prod(part.output.shape[run:]) > 1
            or _first_even_axis(part, domain, len(domain)) > run
        ):
            return None
        loop = VectorLoop(op.body, part, domain, run, run)
        loop.asm.set(_TOTAL, 0 if op.kind == "sum" else LEAST)
        fits = loop.write(take)
        loop.asm.access("str", _TOTAL, at=loop.asm.arguments[-1])
        return loop if fits else None

    def body(unit: Unit, loop: VectorLoop) -> str:
        value = f"({ctype(node.output.dtype)})total"
        value = Epilogue.of(node).apply("total") if op.kind == "sum" else value
        calls = loop.calls(unit, lambda call, output: f"{call('&total')};\n{output} = {value};")
        return f"int32_t total = 0;\n{calls}"

    if op.kind != "argmax":
        yield from _in_place_of(elementwise.reduce(op, node, terms), node, vectorized, body)


def _in_place_of(
    portable: Iterator[Candidate],
    node: ir.Node,
    vectorized: Callable[[ir.Node], "VectorLoop | None"],
    body: Callable[[Unit, "VectorLoop"], str],
) -> Iterator[Candidate]:
    """The portable candidate with a vector loop, which too few rows do without."""
    if whole := vectorized(node):
        plain = next(portable)

        def emit(unit: Unit, rows: Rows) -> str:
            loop = whole if rows is None else vectorized(crop(node, rows))
            return body(unit, loop) if loop else plain.emit(unit, rows)

        cost = whole.asm.cost(math.prod(whole.domain[: whole.first]))
        yield replace(
            plain, kernel=plain.kernel.replace("portable", "helium"), code=cost, emit=emit
        )


def _first_even_axis(node: ir.Node, domain: ir.Shape, end: int) -> int:
    """The first axis from which, up to `end`, each input has all of the domain's axes or none."""
    return next(
        axis
        for axis in range(end + 1)
        if all(
            math.prod(x.shape[axis:end]) in (1, math.prod(domain[axis:end])) for x in node.inputs
        )
    )


class VectorLoop:
    """The routine takes inputs, tables and output. Rows start at axis `first`, runs at `run`."""

    def __init__(self, body: ir.Expr, node: ir.Node, domain: ir.Shape, first: int, run: int):
        self.node, self.domain, self.first, self.run = node, domain, first, run
        self.printer = Printer(body)
        by_content = {data.tobytes(): name for name, data in self.printer.constants.items()}
        self.tables = {expr: by_content[expr.detail.tobytes()] for expr in self.printer.tables}
        self.table_names = list(by_content.values())
        self.arguments = len(node.inputs) + len(self.table_names) + 1
        self.asm = HeliumRoutine(min(self.arguments, MAX_ARGUMENTS), reserved=["r11", _TOTAL, "lr"])

    def write(self, consume: Callable[[HeliumRoutine, Vectorizer, Lanes], None]) -> bool:
        """False if a routine cannot do it, or would not pay."""
        asm, inputs = self.asm, self.node.inputs
        count, length = self.sizes(self.domain)
        too_short = length < _FEWEST_IN_A_RUN or count * length < _FEWEST_IN_A_CALL
        if self.arguments > MAX_ARGUMENTS or too_short:
            return False
        arrays = [*zip(asm.arguments, inputs, strict=False), (asm.arguments[-1], self.node.output)]
        pointers = dict(zip(self.table_names, asm.arguments[len(inputs) :], strict=False))

        def operand(index: int) -> str:
            at, x = arrays[index]
            dense = self.sizes(x.shape)[1] > 1
            return asm.load(at, 0, x.dtype, 32) if dense else asm.broadcast(at, 0, x.dtype)

        vectorizer = Vectorizer(
            asm, operand, {e: pointers[name] for e, name in self.tables.items()}
        )
        try:
            for _ in asm.repeat(count, asm.register() if count > 1 else None):
                with asm.each_word_lane(length):
                    consume(asm, vectorizer, vectorizer.value(self.printer.body))
                    for at, x in arrays:
                        at.move(WORD * x.dtype.itemsize * (self.sizes(x.shape)[1] > 1))
                for at, x in arrays:
                    rows, run = self.sizes(x.shape)
                    passed = (run + -run % WORD) * (run > 1)
                    at.move((run * (rows > 1) - passed) * x.dtype.itemsize)
        except (Unsupported, DoesNotFit):
            return False
        return True

    def sizes(self, shape: ir.Shape) -> tuple[int, int]:
        """How many rows a shape has, and elements in a run."""
        return math.prod(shape[self.first : self.run]), math.prod(shape[self.run :])

    def calls(self, unit: Unit, statements: Callable[[Callable[[str], str], View], str]) -> str:
        """`statements` is given the call, less its last argument, and the first output."""
        node, function = self.node, self.asm.define(unit, "lanes")

        def each(views: list[View]) -> str:
            arguments = ", ".join([*(f"&{view}" for view in views[:-1]), *self.table_names])
            return statements(lambda last: f"{function}({arguments}, {last})", views[-1])

        outer = self.domain[: self.first] + (1,) * (len(self.domain) - self.first)
        return nest(outer, elementwise.array_views(node), each)
