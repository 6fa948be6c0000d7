"""Pooling of int8, four channels to a load."""

from collections.abc import Iterator

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.kernels.portable.accumulate import pool_in_c

_LANE = 0xFFFF  # a sum of unsigned bytes has half a word


def pool(op: ir.Pool, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    x, overflows = node.inputs[0], op.kind == "sum" and Epilogue.of_pool(op, node).bound > _LANE
    if x.dtype == ir.INT8 and x.shape[3] % 4 == 0 and not overflows:
        yield pool_in_c("thumb1", op, node, cycles_per_tap=6)
