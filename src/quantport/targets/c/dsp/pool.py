"""Max pooling, four channels to an instruction."""

from quantport import ir
from quantport.targets.c.kernel import Code
from quantport.targets.c.syntax import render
from quantport.targets.c.unit import Unit
from quantport.targets.c.windows import Geometry


def max_pool(op: ir.Pool, node: ir.Node, unit: Unit) -> Code | None:
    g = Geometry.of(op.window, node)
    if op.kind != "max" or g.input.dtype != ir.INT8 or g.channels % 4:
        return None
    return Code("max_pool", render("dsp/max_pool.c.j2", g=g), overlaps=g.overlaps())
