"""The product of two activations: the right one is packed as weights, at run time."""

from collections.abc import Iterator

from quantport import ir
from quantport.codegen.cost import compiled_c
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.kernels.dsp.gemm import HALVES, DspGemm, TunedGemm
from quantport.codegen.kernels.dsp.requantize import DspRequantizer
from quantport.codegen.rows import Rows, crop
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit


def matmul(op: ir.MatMul, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    a, b = node.inputs
    (batch, height, depth), columns = a.shape, b.shape[2]
    if a.dtype == ir.FLOAT32 or height == 1:  # one row does not repay the packing
        return
    epilogue, depth = Epilogue.of_matmul(node), depth + depth % 2
    requantizer, wide = DspRequantizer.of(epilogue), epilogue.accumulator != ir.INT32
    buffered = not requantizer and op.rescale is not None
    gemm = DspGemm(
        columns, columns, HALVES, None, requantizer, buffered, wide, depth=depth, pitch=2 * depth
    )
    tuned = TunedGemm.of(gemm, batch, height, terms.prices)
    used = 2 * depth * (columns + columns % 2 + tuned.tile.pixels)

    def emit(unit: Unit, rows: Rows) -> str:
        part = crop(node, rows)
        multiply = tuned.call(unit, part.output.shape[1], epilogue, used, weights="packed")
        return render("dsp/matmul.c.j2", op=op, node=part, tile=tuned.tile, multiply=multiply)

    cost = tuned.cost + compiled_c(operations=3 * (a.size + b.size))
    yield Candidate(
        "dsp.matmul", "matmul", cost, emit, scratch=used + gemm.buffer * tuned.tile.pixels
    )
