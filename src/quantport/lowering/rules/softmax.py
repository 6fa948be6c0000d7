"""Softmax: the maximum, a sum of table entries, one reciprocal for each row, and a product."""

from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.functions import exp, reciprocal
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import Deferred, Floats, Value, small_integers

aten = torch.ops.aten


@rule(aten.softmax.int, aten._softmax.default)
def softmax(b: Builder, x: Value, axis: int, *_: Any) -> Value:
    def in_float() -> ir.Tensor:
        reals = x.floats()
        largest = b.reduce("max", [axis], lambda real: real, reals)
        powers = b.map(lambda real, top: exp(real - top), reals, largest)
        return b.map(
            lambda power, total: power / total,
            powers,
            b.reduce("sum", [axis], lambda power: power, powers),
        )

    codes = small_integers(x)
    if codes is None:
        return Floats(b, in_float())
    bits = 30 - (x.shape[axis] - 1).bit_length()  # as many as leave room for a row's sum

    def power(code: ir.Expr, top: ir.Expr) -> ir.Expr:
        return decay(top.cast(ir.INT32) - code.cast(ir.INT32), codes.grid, bits)

    def on_grid(grid: Grid) -> ir.Tensor:
        largest = b.reduce("max", [axis], lambda code: code, codes.tensor)
        totals = b.reduce("sum", [axis], power, codes.tensor, largest)
        shares = b.map(lambda total: reciprocal(total, 30 + bits), totals)
        rescale = grid.rescale(2**-30)
        return b.map(
            lambda code, top, share: power(code, top).mul_shift(share, bits).rescale(rescale),
            codes.tensor,
            largest,
            shares,
        )

    return Deferred(b.shape, on_grid, in_float)


def decay(distance: ir.Expr, grid: Grid, bits: int) -> ir.Expr:
    """`2**bits * exp(-distance * scale)`, for the distance between two codes of `grid`."""

    def table(byte: ir.Expr, step: float, bits: int) -> ir.Expr:
        entries = np.rint(2.0**bits * np.exp(-step * np.arange(256))).astype(np.int32)
        return (byte - 128).cast(ir.INT8).lookup(entries)

    if grid.dtype == ir.INT8:
        return table(distance, grid.scale, bits)
    high = distance >> 8  # exp(a + b) is exp(a) * exp(b), so each byte has a table
    low = table(distance - (high << 8), grid.scale, 30)
    return table(high, 256 * grid.scale, bits).mul_shift(low, 30)
