"""Pooling, a word of channels at a time."""

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Code
from quantport.codegen.loops import WORD
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.windows import Geometry

_BYTES_IN_A_HALFWORD = 256  # that it can add up


def pool(op: ir.Pool, node: ir.Node, unit: Unit) -> Code | None:
    g = Geometry.of(op.window, node)
    dtype, area = g.input.dtype, g.y.kernel * g.x.kernel
    dtypes = [ir.INT8, ir.INT16] if op.kind == "max" else [ir.INT8] * (area <= _BYTES_IN_A_HALFWORD)
    if dtype not in dtypes or g.channels * dtype.itemsize < WORD:
        return None
    epilogue = Epilogue.of_pool(op, node)
    body = render("dsp/pool.c.j2", op=op, g=g, epilogue=epilogue)
    return Code(f"{op.kind}_pool", body, epilogue.constants, overlaps=g.overlaps())
