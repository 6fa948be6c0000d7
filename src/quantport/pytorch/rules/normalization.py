"""Layer, RMS, group and instance norm, and the spreads that they divide by."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering import floats
from quantport.lowering.affine import SUM_BITS
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.functions import bits_for, inverse_root, inverse_root_bits, magnitude
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import (
    Constant,
    Deferred,
    Floats,
    Quantized,
    Value,
    moved,
    small_integers,
)
from quantport.pytorch.rules.arithmetic import batch_norm
from quantport.pytorch.rules.reduction import reduced_axes, require_summable

aten = torch.ops.aten
Weight = Value | None


class _Deviations:
    """Each element's distance from its row's mean (or from zero), and the sum of their squares.

    Rows differ widely in size, so each is first shifted up until it fills 30 bits.
    """

    def __init__(
        self, b: Builder, x: Quantized, axes: list[int], centred: bool, eps: float
    ) -> None:
        self.x, self.count = x, math.prod(x.shape[axis] for axis in axes)
        require_summable(b, x, self.count)
        floor = math.sqrt(eps) / x.grid.scale  # in steps, as if it were one more deviation
        self.up = 30 - bits_for(max(256**x.grid.dtype.itemsize, floor + 1))
        self.bits = 29 - bits_for(self.count)
        self.tensors = [x.tensor]
        if centred:
            mean = ir.Rescale.by(2**self.up / self.count, ir.INT32)
            self.tensors.append(b.reduce("sum", axes, x.grid.steps, x.tensor, rescale=mean))

        floor = min(round(floor * 2**self.up), 2**30 - 1)
        tops = b.reduce(
            "max",
            axes,
            lambda *row: (magnitude(self._plain(*row)) >> 15).minimum(2**15 - 1).cast(ir.INT16),
            *self.tensors,
        )
        self.shifts = b.map(
            lambda top: top.cast(ir.INT32).maximum(max(1, floor >> 15)).leading_zeros() - 17, tops
        )
        self.tensors.insert(0, self.shifts)
        squares = b.reduce("sum", axes, lambda *row: self._square(self.scaled(*row)), *self.tensors)

        def with_eps(total: ir.Expr, shift: ir.Expr) -> ir.Expr:
            eps_term = ir.literal(floor, ir.INT32) << shift
            share = eps_term.mul_shift(round(self.count * 2**self.bits), 30)
            return total + share.mul_shift(eps_term, 30)

        self.totals = b.map(with_eps, squares, self.shifts)
        self.least_bits = max(0, self.bits - 6)  # only a row of equal elements sums to less
        self.root_bits = inverse_root_bits(self.least_bits)

    def scaled(self, shift: ir.Expr, *row: ir.Expr) -> ir.Expr:
        """Takes an element of each of `tensors`."""
        return self._plain(*row) << shift

    def inverse_root(self, total: ir.Expr) -> ir.Expr:
        return inverse_root(total.maximum(2**self.least_bits), self.least_bits)

    def _plain(self, code: ir.Expr, mean: ir.Expr | None = None) -> ir.Expr:
        steps = self.x.grid.steps(code)
        steps = steps << self.up if self.up >= 0 else steps.round_shift(-self.up)
        return steps - mean if mean else steps

    def _square(self, deviation: ir.Expr) -> ir.Expr:
        return deviation.mul_shift(deviation, 60 - self.bits)


def _float_squares(
    b: Builder, x: Value, axes: list[int], centred: bool
) -> tuple[ir.Tensor, ir.Tensor]:
    """The deviations and the sums of their squares."""
    reals = x.floats()
    if centred:
        count = math.prod(x.shape[axis] for axis in axes)
        totals = b.reduce("sum", axes, lambda real: real, reals)
        reals = b.map(lambda real, total: real - total * (1 / count), reals, totals)
    return reals, b.reduce("sum", axes, lambda real: real * real, reals)


def _normalized(
    b: Builder,
    x: Value,
    axes: list[int],
    gain: np.ndarray,
    offset: np.ndarray,
    eps: float,
    centred: bool = True,
) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)

    def in_float() -> ir.Tensor:
        deviations, squares = _float_squares(b, x, axes, centred)
        factors = b.map(lambda total: floats.rsqrt(total * (1 / count) + eps), squares)
        operands = Operands()
        body = operands.read(deviations) * operands.read(factors)
        body = body * operands.constant(gain, ir.FLOAT32) + operands.constant(offset, ir.FLOAT32)
        return b.reshape(operands.map(b, body), b.shape)

    codes = small_integers(x)
    if codes is None:
        return Floats(b, in_float())

    def on_grid(grid: Grid) -> ir.Tensor:
        rows, operands = _Deviations(b, codes, axes, centred, eps), Operands()
        factor = operands.read(b.map(rows.inverse_root, rows.totals))
        # A deviation is at most the root of the sum of squares, so `share` is at most 2**30.
        drop = math.ceil(rows.root_bits - rows.bits / 2)
        share = rows.scaled(*map(operands.read, rows.tensors)).mul_shift(factor, drop)
        step = math.sqrt(count) / 2 ** (30 - rows.bits / 2 + rows.root_bits - drop)
        unit = (step * 2**30 * np.abs(gain).max() + np.abs(offset).max() + grid.scale) / 2**SUM_BITS
        total = share.mul_shift(
            operands.constant(np.rint(gain * step / unit * 2**31), ir.INT32), 31
        )
        total += operands.constant(np.rint(offset / unit), ir.INT32)
        return b.reshape(operands.map(b, total.rescale(grid.rescale(unit))), b.shape)

    return Deferred(b.shape, on_grid, in_float)


def _parameters(
    b: Builder, weight: Weight, bias: Weight, shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(weight, Constant | None) or not isinstance(bias, Constant | None):
        raise b.refusal("its weights are computed at run time", "Apply them after the norm")
    gain = weight.array.reshape(shape) if weight else np.array(1.0)
    return gain, bias.array.reshape(shape) if bias else np.array(0.0)


@rule(aten.layer_norm.default)
def layer_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Weight, bias: Weight, eps: float, *_: Any
) -> Value:
    axes = reduced_axes(x, range(-len(shape), 0))
    return _normalized(b, x, axes, *_parameters(b, weight, bias, shape), eps)


@rule(aten.rms_norm.default)
def rms_norm(
    b: Builder, x: Value, shape: Sequence[int], weight: Weight, eps: float | None
) -> Value:
    axes = reduced_axes(x, range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalized(b, x, axes, *_parameters(b, weight, None, shape), eps, centred=False)


@rule(aten.group_norm.default)
def group_norm(
    b: Builder, x: Value, groups: int, weight: Weight, bias: Weight, eps: float, *_: Any
) -> Value:
    batch, channels, *sizes = x.shape
    shape = (batch, groups, channels // groups, *sizes)
    grouped = moved(b, x, lambda tensor: b.reshape(tensor, shape), shape)
    parameters = _parameters(b, weight, bias, [groups, -1] + [1] * len(sizes))
    return _normalized(b, grouped, list(range(2, len(shape))), *parameters, eps)


@rule(aten.instance_norm.default)
def instance_norm(
    b: Builder,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    own_statistics: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Value:
    if own_statistics:
        return group_norm(b, x, x.shape[1], weight, bias, eps)
    return batch_norm(b, x, weight, bias, mean, variance, momentum, eps)[0]


@rule(aten._native_batch_norm_legit.no_stats)
def batch_statistics(
    b: Builder, x: Value, weight: Weight, bias: Weight, *options: Any
) -> list[Value]:
    parameters = _parameters(b, weight, bias, [-1] + [1] * (len(x.shape) - 2))
    return [_normalized(b, x, [0, *range(2, len(x.shape))], *parameters, options[-1])]


rule(aten.native_layer_norm.default)(lambda *arguments: [layer_norm(*arguments)])
rule(aten.native_group_norm.default)(
    lambda b, x, weight, bias, *sizes: [group_norm(b, x, sizes[3], weight, bias, sizes[4])]
)


def _spread(
    b: Builder, x: Value, axes: list[int], divisor: float, centred: bool, squared: bool
) -> Value:
    """The root of `sum(deviation**2) / divisor`, or its square."""

    def in_float() -> ir.Tensor:
        finish: Callable[[ir.Expr], ir.Expr] = (lambda mean: mean) if squared else floats.sqrt
        totals = _float_squares(b, x, axes, centred)[1]
        return b.reshape(b.map(lambda total: finish(total * (1 / divisor)), totals), b.shape)

    codes = small_integers(x)
    if codes is None:
        return Floats(b, in_float())

    def on_grid(grid: Grid) -> ir.Tensor:
        rows = _Deviations(b, codes, axes, centred, 0)
        drop = math.ceil(rows.root_bits) - 15  # the root of a total is under 2**15
        unit = (
            codes.grid.scale
            / math.sqrt(divisor)
            * 2 ** (30 - rows.bits / 2 - rows.up + drop - rows.root_bits)
        )

        def body(total: ir.Expr, shift: ir.Expr) -> ir.Expr:
            root = total.mul_shift(rows.inverse_root(total), drop).round_shift(shift)
            if squared:
                return root.mul_shift(root, 30).rescale(grid.rescale(unit**2 * 2**30))
            return root.rescale(grid.rescale(unit))

        return b.reshape(b.map(body, rows.totals, rows.shifts), b.shape)

    return Deferred(b.shape, on_grid, in_float)


@rule(aten.var.correction, aten.std.correction, aten.var.dim, aten.std.dim)
def variance(
    b: Builder, x: Value, dims: Sequence[int] | None, correction: float | None, _: bool
) -> Value:
    divisor = math.prod(x.shape) / math.prod(b.shape) - (1 if correction is None else correction)
    if divisor <= 0:
        raise b.refusal("it has too few elements, and is NaN", "Lower its correction")
    squared = getattr(b.node.target, "overloadpacket", None) is aten.var
    return _spread(b, x, reduced_axes(x, dims), divisor, centred=True, squared=squared)


@rule(aten.linalg_vector_norm.default)
def vector_norm(b: Builder, x: Value, order: float, dims: Sequence[int] | None, *_: Any) -> Value:
    if order != 2:
        raise b.refusal("only the 2-norm is supported", "Write it with abs, pow and sum")
    return _spread(b, x, reduced_axes(x, dims), 1, centred=False, squared=False)
