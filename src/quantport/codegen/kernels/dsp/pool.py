"""Pooling, a word of channels at a time: SSUB8 and SEL take maxima, and SXTAB16 adds."""

import math

from quantport import ir
from quantport.codegen.kernel import Offers, Problem
from quantport.codegen.kernels.portable import accumulate
from quantport.codegen.loops import WORD

_MOST_TAPS = 256  # bytes that a halfword can add up


def pool(op: ir.Pool, problem: Problem) -> Offers:
    x, taps = problem.input, math.prod(op.window.kernel)
    dtypes = [ir.INT8, ir.INT16] if op.kind == "max" else [ir.INT8] * (taps <= _MOST_TAPS)
    if x.dtype in dtypes and x.shape[3] * x.dtype.itemsize >= WORD:
        yield from accumulate.pool(op, problem, "dsp", tap_cycles=x.dtype.itemsize)
