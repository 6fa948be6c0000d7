"""The product of two int8 activations: the right one is packed as weights, a tile at a time."""

from collections.abc import Iterator

from quantport import ir
from quantport.codegen.cost import compiled_c
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.kernels.thumb1.dense import TILE, Gemv
from quantport.codegen.rows import Rows, crop
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit


def matmul(op: ir.MatMul, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    a, b = node.inputs
    (batch, height, depth), columns = a.shape, b.shape[2]
    if a.dtype != ir.INT8 or height == 1:  # one row does not repay the packing
        return
    gemv = Gemv(a.dtype, depth, columns, batch * height, terms.prices)
    values = {"op": op, "tile": TILE, "gemv": gemv, "epilogue": Epilogue.of_matmul(node)}

    def emit(unit: Unit, rows: Rows) -> str:
        routines = gemv.define(unit)
        return render("thumb1/matmul.c.j2", node=crop(node, rows), routines=routines, **values)

    cost = gemv.cost + compiled_c(operations=4 * b.size)
    yield Candidate("thumb1.matmul", "matmul", cost, emit, scratch=depth * min(columns, TILE))
