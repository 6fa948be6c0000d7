"""Pooling of int8, four channels to a load."""

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Code
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.windows import Geometry

_LANE = 0xFFFF  # a sum of unsigned bytes has half a word


def pool(op: ir.Pool, node: ir.Node, unit: Unit) -> Code | None:
    g = Geometry.of(op.window, node)
    epilogue = Epilogue.of_pool(op, node)
    if g.input.dtype != ir.INT8 or g.channels % 4 or (op.kind == "sum" and epilogue.bound > _LANE):
        return None
    body = render("thumb1/pool.c.j2", op=op, g=g, epilogue=epilogue)
    return Code(f"{op.kind}_pool", body, epilogue.constants, overlaps=g.overlaps())
