"""The product of two int8 activations: the right one is packed as weights, a tile at a time."""

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.thumb1.dense import TILE, add_up, sum_routines
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit

_LEAST_ROWS = 2  # one does not repay the packing


def matmul(op: ir.MatMul, node: ir.Node, unit: Unit) -> Code | None:
    a, b = node.inputs
    (batch, rows, depth), columns = a.shape, b.shape[2]
    if a.dtype != ir.INT8 or rows < _LEAST_ROWS:
        return None
    body = render(
        "thumb1/matmul.c.j2",
        op=op,
        node=node,
        tile=TILE,
        routines=sum_routines(unit, a.dtype, depth, columns, batch * rows),
        add_up=add_up(depth),
        epilogue=Epilogue.of_matmul(node),
    )
    return Code("matmul", body, scratch=depth * min(columns, TILE))
