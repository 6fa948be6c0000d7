"""Pooling of int8, four channels to a load."""

from quantport import ir
from quantport.codegen.kernel import Offers, Problem
from quantport.codegen.kernels.portable import accumulate

_LANE = 0xFFFF  # a sum of unsigned bytes has half a word


def pool(op: ir.Pool, problem: Problem) -> Offers:
    overflows = op.kind == "sum" and problem.epilogue.bound > _LANE
    if problem.input.dtype == ir.INT8 and problem.geometry.channels % 4 == 0 and not overflows:
        yield from accumulate.pool(op, problem, "thumb1")
