"""Softmax: each row's maximum, a sum of table entries, and one reciprocal or logarithm of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering import floats
from quantport.lowering.affine import SUM_BITS, Affine
from quantport.lowering.builder import Builder
from quantport.lowering.functions import LOG_BITS, bits_for, log2, reciprocal, select
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.rules.selection import TRUTH, Choice
from quantport.lowering.values import Constant, Deferred, Floats, Quantized, Value, small_integers

aten = torch.ops.aten
MASKING = -1e4  # a score this low stands for minus infinity


@rule(aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
def softmax(b: Builder, x: Value, axis: int, *_: Any) -> Value:
    def in_float() -> ir.Tensor:
        reals, top, total = _float_rows(b, x, axis)
        return b.map(lambda real, top, total: floats.exp(real - top) / total, reals, top, total)

    scores, kept = _unmasked(x)
    if scores is None:
        return Floats(b, in_float())

    def on_grid(grid: Grid) -> ir.Tensor:
        rows = _Rows(b, scores, axis, kept)
        bits, rescale = rows.bits, grid.rescale(2**-30)
        # Only a row that is masked whole sums to less than its largest entry.
        shares = b.map(lambda total: reciprocal(total.maximum(2**bits), 30 + bits), rows.totals)
        return b.map(
            lambda share, *row: rows.power(*row).mul_shift(share, bits).rescale(rescale),
            shares,
            *rows.tensors,
        )

    return Deferred(b.shape, on_grid, in_float)


@rule(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(b: Builder, x: Value, axis: int, *_: Any) -> Value:
    def in_float() -> ir.Tensor:
        reals, top, total = _float_rows(b, x, axis)
        return b.map(lambda real, top, log: real - top - log, reals, top, b.map(floats.log, total))

    scores = small_integers(x)
    if scores is None:
        return Floats(b, in_float())

    def on_grid(grid: Grid) -> ir.Tensor:
        rows = _Rows(b, scores, axis, None)
        widest = scores.grid.scale * 256**scores.grid.dtype.itemsize
        unit = (widest + math.log(x.shape[axis])) / 2**SUM_BITS
        per_log = ir.Rescale.by(math.log(2) / 2**LOG_BITS / unit, ir.INT32)
        per_step = ir.Rescale.by(scores.grid.scale / unit, ir.INT32)
        logs = b.map(lambda t: (log2(t) - (rows.bits << LOG_BITS)).rescale(per_log), rows.totals)

        def body(log: ir.Expr, code: ir.Expr, top: ir.Expr) -> ir.Expr:
            below = (code.cast(ir.INT32) - top.cast(ir.INT32)).rescale(per_step)
            return (below - log).rescale(grid.rescale(unit))

        return b.map(body, logs, *rows.tensors)

    return Deferred(b.shape, on_grid, in_float)


class _Rows:
    """The sum of `2**bits * exp(score - largest)` along each row, without masked scores."""

    def __init__(self, b: Builder, scores: Quantized, axis: int, kept: ir.Tensor | None) -> None:
        self.grid = scores.grid
        self.bits = 30 - bits_for(b.shape[axis])  # as many as leave room for the sum
        mask = [kept] if kept else []
        self.tensors = [scores.tensor, b.reduce("max", [axis], self.visible, scores.tensor, *mask)]
        self.tensors += mask
        self.totals = b.reduce("sum", [axis], self.power, *self.tensors)

    def visible(self, code: ir.Expr, kept: ir.Expr | None = None) -> ir.Expr:
        lowest = ir.literal(ir.limits(code.dtype)[0], code.dtype)
        return select(kept.cast(ir.INT32), code, lowest) if kept else code

    def power(self, code: ir.Expr, top: ir.Expr, kept: ir.Expr | None = None) -> ir.Expr:
        distance = top.cast(ir.INT32) - code.cast(ir.INT32)
        if kept:
            return self._decay(distance.maximum(0)) * kept.cast(ir.INT32)
        return self._decay(distance)

    def _decay(self, distance: ir.Expr) -> ir.Expr:
        def table(byte: ir.Expr, step: float, bits: int) -> ir.Expr:
            entries = np.rint(2.0**bits * np.exp(-step * np.arange(256))).astype(np.int32)
            return (byte - 128).cast(ir.INT8).lookup(entries)

        if self.grid.dtype == ir.INT8:
            return table(distance, self.grid.scale, self.bits)
        high = distance >> 8  # exp(a + b) is exp(a) * exp(b), so each byte has a table
        low = table(distance - (high << 8), self.grid.scale, 30)
        return table(high, 256 * self.grid.scale, self.bits).mul_shift(low, 30)


def _unmasked(x: Value) -> tuple[Quantized | None, ir.Tensor | None]:
    """The quantized scores behind an attention mask, and which of them count."""
    if isinstance(x, Choice):
        for scores, fill, flip in ((x.no, x.yes, True), (x.yes, x.no, False)):
            if isinstance(fill, Constant) and fill.array.max() <= MASKING:
                codes, kept = _unmasked(scores)
                keep: Callable[..., ir.Expr] = _cleared if flip else lambda bit: bit
                own = x.b.map(keep, x.condition.quantize(TRUTH))
                return codes, x.b.map(ir.Expr.minimum, own, kept) if kept else own
    if isinstance(x, Affine) and len(x.terms) == 1:
        (source, factor), kept_scores = x.terms[0], x.offset > MASKING
        if factor.size == 1 and factor > 0 and not x.offset[kept_scores].any():
            grid = replace(source.grid, scale=source.grid.scale * factor.item())
            kept = ir.Tensor.constant(np.asarray(kept_scores, np.int8))
            return Quantized(x.b, source.tensor, grid), kept
    return small_integers(x), None


def _cleared(bit: ir.Expr) -> ir.Expr:
    return (1 - bit.cast(ir.INT32)).cast(bit.dtype)


def _float_rows(b: Builder, x: Value, axis: int) -> tuple[ir.Tensor, ir.Tensor, ir.Tensor]:
    reals = x.floats()
    top = b.reduce("max", [axis], lambda real: real, reals)
    return reals, top, b.reduce("sum", [axis], lambda real, top: floats.exp(real - top), reals, top)
