"""The product of two activations: the right one is packed as weights, at run time."""

from quantport import ir
from quantport.targets.c.dsp.finish import Finish
from quantport.targets.c.dsp.multiplication import Multiplication
from quantport.targets.c.dsp.packing import HALVES
from quantport.targets.c.dsp.product import Product
from quantport.targets.c.epilogue import Epilogue
from quantport.targets.c.kernel import Code
from quantport.targets.c.syntax import render
from quantport.targets.c.unit import Unit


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
