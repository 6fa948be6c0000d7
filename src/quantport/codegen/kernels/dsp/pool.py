"""Pooling, a word of channels at a time: SSUB8 and SEL take maxima, and SXTAB16 adds."""

import math
from collections.abc import Iterator

from quantport import ir
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.kernels.portable.accumulate import pool_in_c
from quantport.codegen.loops import WORD

_MOST_TAPS = 256  # bytes that a halfword can add up


def pool(op: ir.Pool, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    x, taps = node.inputs[0], math.prod(op.window.kernel)
    dtypes = [ir.INT8, ir.INT16] if op.kind == "max" else [ir.INT8] * (taps <= _MOST_TAPS)
    if x.dtype in dtypes and x.shape[3] * x.dtype.itemsize >= WORD:
        yield pool_in_c("dsp", op, node, cycles_per_tap=x.dtype.itemsize)
