"""Elementwise arithmetic between tensors, clamps and batch norm.

A function of one quantized tensor alone is cheaper as a `Tabulated`.
"""

import operator
from typing import TypeGuard

import numpy as np

from quantport import ir
from quantport.ir.builder import Body
from quantport.lowering import floats
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.functions import bits_for, magnitude, reciprocal
from quantport.lowering.qparams import QParams
from quantport.lowering.tabulated import Tabulated
from quantport.lowering.values import Constant, Deferred, Floats, Value, as_value

Operand = Value | float
Param = Constant | None


def _affine(b: LayerBuilder, x: Value) -> Affine | None:
    if isinstance(x, Affine):
        return x
    if codes := x.small_codes():
        return Affine(b, [Term(codes)])
    if isinstance(x, Constant):
        return Affine(b, [], x.array)
    return x.unclamped() if isinstance(x, Tabulated) else None


def _in_float(b: LayerBuilder, body: Body, *inputs: Value) -> Floats:
    return Floats(b, b.map(body, *(x.floats() for x in inputs)))


def add(b: LayerBuilder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    """`x + alpha * y`."""
    x, y = as_value(b, x), as_value(b, y)
    left, right = _affine(b, x), _affine(b, y)
    if left and right:
        return left.plus(b, right.scaled(b, np.array(alpha)))
    plain: dict[float, Body] = {1: operator.add, -1: operator.sub}
    return _in_float(b, plain.get(alpha, lambda p, q: p + q * alpha), x, y)


def _is_gate(x: Value) -> TypeGuard[Tabulated]:
    """Between -1 and 1, sixteen bits lose nothing that the product's scale could show."""
    return isinstance(x, Tabulated) and bool(np.abs(x.float32).max() <= 1)


def multiply(b: LayerBuilder, x: Operand, y: Operand) -> Value:
    x, y = as_value(b, x), as_value(b, y)
    if isinstance(x, Constant):
        x, y = y, x
    left, right = x.small_codes(), y.small_codes()
    if left and not right and _is_gate(y):  # as in GLU, which is one operator to a quantizer
        right = y.as_int16()
    if left and right:
        left, right = left.for_sums(), right.for_sums()

        def in_integers(qparams: QParams) -> ir.Tensor:
            rescale = qparams.rescale(left.qparams.scale * right.qparams.scale)
            return b.map(
                lambda p, q: (left.qparams.steps(p) * right.qparams.steps(q)).rescale(rescale),
                left.tensor,
                right.tensor,
            )

        return Deferred(b.shape, in_integers, lambda: _in_float(b, operator.mul, x, y).tensor)
    if isinstance(y, Constant) and np.isfinite(y.array).all() and (affine := _affine(b, x)):
        return affine.scaled(b, y.array)
    return _in_float(b, operator.mul, x, y)


def divide(b: LayerBuilder, x: Operand, y: Operand) -> Value:
    x, y = as_value(b, x), as_value(b, y)
    if isinstance(y, Constant) and _affine(b, x):
        with np.errstate(divide="ignore", over="ignore"):
            factor = Constant(b, np.asarray(1 / y.array))
        return multiply(b, x, factor)
    top, bottom = x.small_codes(), y.small_codes()
    if not top or not bottom:
        return _in_float(b, operator.truediv, x, y)

    def inverse(code: ir.Expr) -> ir.Expr:  # a divisor of zero counts as one step
        steps = bottom.qparams.steps(code)
        return reciprocal(magnitude(steps).maximum(1), 30) * ((steps >> 31) * 2 + 1)

    def in_integers(qparams: QParams) -> ir.Tensor:
        drop = bits_for(top.qparams.reach)
        rescale = qparams.rescale(top.qparams.scale / bottom.qparams.scale * 2 ** (drop - 30))
        return b.map(
            lambda code, factor: top.qparams.steps(code).mul_shift(factor, drop).rescale(rescale),
            top.tensor,
            b.map(inverse, bottom.tensor),
        )

    return Deferred(b.shape, in_integers, lambda: _in_float(b, operator.truediv, x, y).tensor)


def batch_norm(
    b: LayerBuilder, x: Value, weight: Param, bias: Param, mean: Constant, var: Constant, eps: float
) -> Value:
    """Normalizes axis 1 by fixed statistics."""
    gain = (weight.array if weight else 1.0) / np.sqrt(var.array + eps)
    shift = (bias.array if bias else 0.0) - mean.array * gain
    shape = [-1] + [1] * (len(x.shape) - 2)
    factor, offset = (Constant(b, part.reshape(shape)) for part in (gain, shift))
    return add(b, multiply(b, x, factor), offset)


def clamp(b: LayerBuilder, x: Value, low: float | None = None, high: float | None = None) -> Value:
    least, most = -np.inf if low is None else low, np.inf if high is None else high
    return Deferred(
        x.shape,
        lambda qparams: x.quantize(qparams.clamped(least, most)),
        lambda: b.map(lambda real: floats.clamp(real, least, most), x.floats()),
    )
