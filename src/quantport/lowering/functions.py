"""Functions that the IR has no primitive for, written in those that it has."""

import math

from quantport import ir


def reciprocal(x: ir.Expr, bits: int) -> ir.Expr:
    """`2**bits / x` for a positive int32, to 28 bits. The result must not pass `2**30`."""
    zeros = x.leading_zeros()
    fraction = x << (zeros - 1)  # from 1/2 to 1, in units of 2**-31
    one = 2**29
    estimate = round(48 / 17 * one) - fraction.mul_shift(round(32 / 17 * one), 31)
    for _ in range(3):  # Newton's method doubles the four good bits each time
        estimate = estimate.mul_shift(2 * one - fraction.mul_shift(estimate, 31), 29)
    return estimate.round_shift((61 - bits) - zeros)


def exp(x: ir.Expr) -> ir.Expr:
    """Of a float, without libm, so that every target rounds alike. It saturates at both ends."""
    x = x.maximum(-87.0).minimum(88.0)
    power = (x * (1 / math.log(2))).cast(ir.INT32)
    whole = power.cast(ir.FLOAT32)
    head = 355 / 512  # of log(2): short, so that its product is exact
    rest = x - whole * head - whole * (math.log(2) - head)
    series = ir.literal(1 / math.factorial(7), ir.FLOAT32)
    for degree in reversed(range(7)):
        series = series * rest + 1 / math.factorial(degree)
    return series * ((power + 127) << 23).bitcast()
