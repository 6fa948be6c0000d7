"""The product of two activations: the right one is packed as weights, at run time."""

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.dsp.finish import Finish
from quantport.codegen.kernels.dsp.multiplication import Multiplication
from quantport.codegen.kernels.dsp.packing import HALVES
from quantport.codegen.kernels.dsp.product import Product
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit


def matmul(op: ir.MatMul, node: ir.Node, unit: Unit) -> Code | None:
    a, b = node.inputs
    (batch, rows, depth), columns = a.shape, b.shape[2]
    if a.dtype == ir.FLOAT32 or rows == 1:  # one row does not repay the packing
        return None
    epilogue, depth = Epilogue.of_matmul(node), depth + depth % 2
    wide = epilogue.accumulator != ir.INT32
    product = Product(depth, columns, 2 * depth, 0, HALVES, None, Finish.of(epilogue), wide)
    multiplication = Multiplication.of(product, epilogue, columns, batch, rows)
    tile = multiplication.tiles[0]
    used = 2 * depth * (columns + columns % 2 + tile.pixels)
    multiply = multiplication.statements(unit, "packed", used)
    body = render("dsp/matmul.c.j2", op=op, node=node, tile=tile, multiply=multiply)
    return Code("matmul", body, scratch=used + multiplication.pending * tile.pixels)
