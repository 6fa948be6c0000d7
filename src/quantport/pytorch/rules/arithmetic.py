"""Elementwise arithmetic between tensors, clamps and batch norm.

A call that depends on one quantized tensor alone never gets here: it is a `Curve`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np
import torch

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import Builder
from quantport.lowering.curve import Curve
from quantport.lowering.functions import bits_for, magnitude, reciprocal
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import (
    Constant,
    Deferred,
    Floats,
    Value,
    as_value,
    clamped,
    small_integers,
)

aten = torch.ops.aten
Operand = Value | float


def _affine(b: Builder, x: Value) -> Affine | None:
    if isinstance(x, Affine):
        return x
    if codes := small_integers(x):
        return Affine(b, [Term(codes, np.array(1.0))], np.array(0.0))
    if isinstance(x, Constant):
        return Affine(b, [], x.array)
    return x.unclamped() if isinstance(x, Curve) else None


def _in_float(b: Builder, body: Callable[..., ir.Expr], *inputs: Value) -> Floats:
    return Floats(b, b.map(body, *(x.floats() for x in inputs)))


@rule(aten.add.Tensor, aten.add.Scalar)
def add(b: Builder, x: Operand, y: Operand, alpha: float = 1) -> Value:
    x, y = as_value(b, x), as_value(b, y)
    left, right = _affine(b, x), _affine(b, y)
    if left and right:
        return left.plus(b, right.scaled(b, np.array(alpha)))
    plain: dict[float, Callable[..., ir.Expr]] = {1: operator.add, -1: operator.sub}
    return _in_float(b, plain.get(alpha, lambda p, q: p + q * alpha), x, y)


@rule(aten.sub.Tensor, aten.sub.Scalar)
def subtract(b: Builder, x: Operand, y: Operand, alpha: float) -> Value:
    return add(b, x, y, -alpha)


@rule(aten.rsub.Tensor, aten.rsub.Scalar)
def subtract_from(b: Builder, x: Operand, y: Operand, alpha: float) -> Value:
    return add(b, y, x, -alpha)


@rule(aten.lerp.Scalar)
def blend(b: Builder, x: Value, y: Value, weight: float) -> Value:
    kept = multiply(b, x, 1 - weight)
    return add(b, kept, y, weight)


def _is_gate(x: Value) -> TypeGuard[Curve]:
    """Between -1 and 1, sixteen bits lose nothing that the product's grid could show."""
    return isinstance(x, Curve) and bool(x.values.float().abs().max() <= 1)


@rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(b: Builder, x: Operand, y: Operand) -> Value:
    x, y = as_value(b, x), as_value(b, y)
    if isinstance(x, Constant):
        x, y = y, x
    left, right = small_integers(x), small_integers(y)
    if left and not right and _is_gate(y):  # as in GLU, which is one operator to a quantizer
        right = y.rounded()
    if left and right:
        left, right = left.for_kernels(), right.for_kernels()

        def on_grid(grid: Grid) -> ir.Tensor:
            rescale = grid.rescale(left.grid.scale * right.grid.scale)
            return b.map(
                lambda p, q: (left.grid.steps(p) * right.grid.steps(q)).rescale(rescale),
                left.tensor,
                right.tensor,
            )

        return Deferred(b.shape, on_grid, lambda: _in_float(b, operator.mul, x, y).tensor)
    if isinstance(y, Constant) and np.isfinite(y.array).all() and (affine := _affine(b, x)):
        return affine.scaled(b, y.array)
    return _in_float(b, operator.mul, x, y)


@rule(aten.div.Tensor, aten.div.Scalar)
def divide(b: Builder, x: Operand, y: Operand) -> Value:
    x, y = as_value(b, x), as_value(b, y)
    if isinstance(y, Constant) and _affine(b, x):
        return multiply(b, x, Constant(b, 1 / y.data.double()))
    top, bottom = small_integers(x), small_integers(y)
    if not top or not bottom:
        return _in_float(b, operator.truediv, x, y)

    def inverse(code: ir.Expr) -> ir.Expr:  # a divisor of zero counts as one step
        steps = bottom.grid.steps(code)
        return reciprocal(magnitude(steps).maximum(1), 30) * ((steps >> 31) * 2 + 1)

    def on_grid(grid: Grid) -> ir.Tensor:
        drop = bits_for(top.grid.reach)
        rescale = grid.rescale(top.grid.scale / bottom.grid.scale * 2 ** (drop - 30))
        return b.map(
            lambda code, factor: top.grid.steps(code).mul_shift(factor, drop).rescale(rescale),
            top.tensor,
            b.map(inverse, bottom.tensor),
        )

    return Deferred(b.shape, on_grid, lambda: _in_float(b, operator.truediv, x, y).tensor)


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm(
    b: Builder,
    x: Value,
    weight: Constant | None,
    bias: Constant | None,
    mean: Constant,
    variance: Constant,
    _momentum: float,
    eps: float,
) -> list[Value]:
    gain = (weight.array if weight else 1.0) / np.sqrt(variance.array + eps)
    shift = (bias.array if bias else 0.0) - mean.array * gain
    shape = [-1] + [1] * (len(x.shape) - 2)
    factor, offset = (Constant(b, torch.from_numpy(part.reshape(shape))) for part in (gain, shift))
    return [add(b, multiply(b, x, factor), offset)]


@rule(aten._native_batch_norm_legit_functional, aten.native_dropout.default, aten.bernoulli)
def in_training(b: Builder, *_: Any) -> Value:
    raise b.refusal("it is in training mode", "Call model.eval() before quantizing")


@rule(aten.clamp.default, aten.clip.default, aten.hardtanh.default)
def clamp(b: Builder, x: Value, low: float | None, high: float | None = None) -> Value:
    return clamped(b, x, -np.inf if low is None else low, np.inf if high is None else high)


rule(aten.relu.default)(lambda b, x: clamp(b, x, 0))
rule(aten.relu6.default)(lambda b, x: clamp(b, x, 0, 6))
rule(aten.clamp_min.default)(lambda b, x, low: clamp(b, x, low))
rule(aten.clamp_max.default)(lambda b, x, high: clamp(b, x, None, high))
