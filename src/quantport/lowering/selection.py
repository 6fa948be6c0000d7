"""Operators that choose, for each element, between tensors."""

from functools import partial

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.arithmetic import Operand, add, clamp, multiply
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.functions import select
from quantport.lowering.qparams import BOOLEAN
from quantport.lowering.values import Constant, Deferred, Value, as_value, combined


class Where(Deferred):
    """`yes if condition else no`. The parts stay visible, so that a softmax can tell a mask."""

    def __init__(self, b: LayerBuilder, condition: Value, yes: Operand, no: Operand) -> None:
        self.b, self.condition, self.yes, self.no = b, condition, as_value(b, yes), as_value(b, no)
        chosen = combined(b, self._choose, self.yes, self.no)
        super().__init__(b.shape, chosen.quantize, chosen.floats)

    def _choose(self, *options: ir.Tensor) -> ir.Tensor:
        truth = self.condition.quantize(BOOLEAN)
        return self.b.map(lambda bit, *either: select(bit.cast(ir.INT32), *either), truth, *options)


def maximum(b: LayerBuilder, x: Value, y: Value) -> Value:
    return combined(b, partial(b.map, ir.Expr.maximum), x, y)


def minimum(b: LayerBuilder, x: Value, y: Value) -> Value:
    return combined(b, partial(b.map, ir.Expr.minimum), x, y)


def clamp_by_tensors(b: LayerBuilder, x: Value, low: Value | None, high: Value | None) -> Value:
    x = maximum(b, x, low) if low else x
    return minimum(b, x, high) if high else x


def prelu(b: LayerBuilder, x: Value, weight: Constant) -> Value:
    """`weight` has a slope for each position along axis 1, or one for all."""
    slopes = Constant(b, weight.data.reshape([-1] + [1] * (len(x.shape) - 2)))
    halves = clamp(b, x, low=0), clamp(b, x, high=0)
    if codes := x.small_codes():
        above, below = (half.rounded(b, codes.qparams) for half in halves)
        return Affine(b, [Term(above), Term(below, slopes.array)])
    return add(b, halves[0], multiply(b, halves[1], slopes))
