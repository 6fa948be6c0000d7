"""The sum or difference of two int8 tensors."""

import math
from functools import partial

from quantport import ir
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.thumb1.finish import saturate
from quantport.codegen.kernels.thumb1.routine import Pointer, Routine, best_unrolled
from quantport.codegen.memory import Overlap
from quantport.codegen.unit import Unit


def add(op: ir.Map, node: ir.Node, unit: Unit) -> Code | None:
    """Takes the form that lowering gives: exact multiples of both, joined and then shifted."""
    result, body = node.output, op.body
    if result.dtype != ir.INT8 or [x.type for x in node.inputs] != [result.type] * 2:
        return None
    if body.kind != "rescale" or (joined := body.args[0]).kind not in ("add", "sub"):
        return None
    zero_point, rescale = body.detail
    multiplier, factors, offset = int(rescale.multiplier), {}, -zero_point
    shift = int(rescale.shift) - multiplier.bit_length() + 1
    if multiplier.bit_count() != 1 or not 1 <= shift <= 22:
        return None
    for term, sign in zip(joined.args, (1, 1 if joined.kind == "add" else -1), strict=True):
        if (factor := _factor(term)) is None:
            return None
        factors[term.args[0].detail] = sign * factor
        offset -= sign * factor * term.detail[0]
    offset += 2 * (rescale.zero_point - rescale.low) + 1 << shift - 1
    if len(factors) != 2 or abs(offset) + 128 * sum(map(abs, factors.values())) >= 2**31:
        return None
    routine = best_unrolled(partial(_routine, result.size, factors, offset, shift, rescale), 1)
    call = f"{routine.define(unit, 'add_elements')}(input0, input1, output, 0);"
    return Code("add", call, overlaps=[Overlap(index, -math.inf, 0) for index in range(2)])


def _factor(term: ir.Expr) -> int | None:
    """The integer by which a term multiplies an operand, less its zero point, if that is all."""
    if term.kind != "rescale" or term.args[0].kind != "operand":
        return None
    rescale = term.detail[1]
    factor, rest = divmod(int(rescale.multiplier), 1 << int(rescale.shift))
    clamps = 255 * factor > min(-rescale.low, rescale.high)
    return None if rest or clamps or rescale.zero_point else factor


def _routine(
    size: int, factors: dict[int, int], offset: int, shift: int, rescale: ir.Rescale, unroll: int
) -> Routine:
    """One index runs through both inputs and the output."""
    r, index, a, b, scales = Routine(), "r3", "r4", "r5", ("r6", "r7")
    for register, number in ("r12", offset), ("lr", rescale.high - rescale.low << shift):
        r.constant(a, number)
        r("MOV", register, a)
    for operand, factor in factors.items():
        r.constant(scales[operand], factor)
    for _ in r.repeat(size, unroll, Pointer(index), 1, a):
        for value, source, scale in zip((a, b), ("r0", "r1"), scales, strict=True):
            r("LDRSB", value, source, index)
            r("MULS", value, scale)
        r("ADD", a, b)
        r("ADD", a, "r12")
        with saturate(r, a, "lr", rescale, b):
            r("LSRS", a, a, shift)
            r("ADDS", a, rescale.low % 256)
        r("STRB_AT", a, "r2", index)
        r("ADDS", index, 1)
    return r
