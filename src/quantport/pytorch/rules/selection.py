"""Operators that choose, for each element, between tensors."""

from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import Builder
from quantport.lowering.functions import select
from quantport.lowering.grid import TRUTH
from quantport.lowering.registry import rule
from quantport.lowering.values import (
    Constant,
    Deferred,
    Quantized,
    Value,
    as_value,
    clamped,
    small_integers,
)
from quantport.pytorch.rules.arithmetic import add, multiply

aten = torch.ops.aten


class Choice(Deferred):
    """Its parts stay in view, so that a softmax can tell a mask."""

    def __init__(self, b: Builder, condition: Value, yes: Value, no: Value) -> None:
        self.b, self.condition, self.yes, self.no = b, condition, yes, no
        super().__init__(
            b.shape,
            lambda grid: self._choose(yes.quantize(grid), no.quantize(grid)),
            lambda: self._choose(yes.floats(), no.floats()),
        )

    def _choose(self, *options: ir.Tensor) -> ir.Tensor:
        truth = self.condition.quantize(TRUTH)
        return self.b.map(lambda bit, *either: select(bit.cast(ir.INT32), *either), truth, *options)


@rule(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar)
def where(b: Builder, condition: Value, yes: Value | float, no: Value | float) -> Value:
    return Choice(b, condition, as_value(b, yes), as_value(b, no))


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(b: Builder, x: Value, mask: Value, fill: Value | float) -> Value:
    return where(b, mask, fill, x)


@rule(aten.maximum.default, aten.max.other, aten.clamp_min.Tensor)
def maximum(b: Builder, x: Value, y: Value, pick: Any = ir.Expr.maximum) -> Value:
    return Deferred(
        b.shape,
        lambda grid: b.map(pick, x.quantize(grid), y.quantize(grid)),
        lambda: b.map(pick, x.floats(), y.floats()),
    )


@rule(aten.minimum.default, aten.min.other, aten.clamp_max.Tensor)
def minimum(b: Builder, x: Value, y: Value) -> Value:
    return maximum(b, x, y, ir.Expr.minimum)


@rule(aten.clamp.Tensor)
def clamp_by_tensors(b: Builder, x: Value, low: Value | None, high: Value | None) -> Value:
    x = maximum(b, x, low) if low else x
    return minimum(b, x, high) if high else x


@rule(aten.prelu.default)
def prelu(b: Builder, x: Value, weight: Constant) -> Value:
    slopes = weight.data.reshape([-1] + [1] * (len(x.shape) - 2))
    halves = clamped(b, x, 0, np.inf), clamped(b, x, -np.inf, 0)
    if codes := small_integers(x):
        above, below = (Quantized(b, half.quantize(codes.grid), codes.grid) for half in halves)
        terms = [Term(above, np.array(1.0)), Term(below, slopes.double().numpy())]
        return Affine(b, terms, np.array(0.0))
    return add(b, halves[0], multiply(b, halves[1], Constant(b, slopes)))
