"""Sums of quantized tensors with constant factors: add, subtract, scale, batch norm."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.grid import Grid
from quantport.lowering.values import Quantized, Value

# The int32 sum keeps two bits spare, which TOSA's RESCALE asks of its input.
SUM_BITS = 29


class Term(NamedTuple):
    source: Quantized
    factor: np.ndarray

    @property
    def step(self) -> np.ndarray:
        """What one step of the source adds to the sum."""
        return self.factor * self.source.grid.scale


@dataclass(eq=False)
class Affine(Value):
    """`sum(source * factor for source, factor in terms) + offset`, all broadcast."""

    b: Builder
    terms: list[Term]
    offset: np.ndarray

    def __post_init__(self) -> None:
        parts = [part.shape for term in self.terms for part in term]
        self.shape = np.broadcast_shapes(self.offset.shape, *parts)

    def scaled(self, b: Builder, factor: np.ndarray) -> "Affine":
        terms = [Term(term.source, term.factor * factor) for term in self.terms]
        return Affine(b, terms, self.offset * factor if self.offset.any() else self.offset)

    def plus(self, b: Builder, other: "Affine") -> "Affine":
        return Affine(b, self.terms + other.terms, self.offset + other.offset)

    def quantize(self, grid: Grid) -> ir.Tensor:
        reach = sum(np.abs(term.step).max() * term.source.grid.reach for term in self.terms)
        # Past this an offset saturates the result anyway, and would only cost precision.
        limit = reach + grid.reach * grid.scale
        offset = np.clip(self.offset, -limit, limit)
        steps = max(1.0, (reach + np.abs(offset).max()) / grid.scale)
        unit = grid.scale / 2 ** (SUM_BITS - math.ceil(math.log2(steps)))

        operands = Operands()
        total = None
        for term in self.terms:
            total = _accumulate(operands, total, term.source, term.step / unit)
        assert total is not None, "a sum of constants is folded before it gets here"
        if offset.any() or offset.size > 1:
            total += operands.constant(np.rint(offset / unit), ir.INT32)
        result = operands.map(self.b, total.rescale(grid.rescale(unit)))
        return self.b.reshape(result, self.shape)

    def floats(self) -> ir.Tensor:
        operands = Operands()
        total = operands.constant(self.offset, ir.FLOAT32)
        for term in self.terms:
            steps = term.source.grid.steps(operands.read(term.source.tensor))
            total += steps.cast(ir.FLOAT32) * operands.constant(term.step, ir.FLOAT32)
        return self.b.reshape(operands.map(self.b, total), self.shape)


def _accumulate(
    operands: Operands, total: ir.Expr | None, source: Quantized, factor: np.ndarray
) -> ir.Expr:
    """`total + (source - zero_point) * factor`."""
    code, grid = operands.read(source.tensor), source.grid
    # A whole factor is precise enough for a byte, and spares the kernel a long multiply.
    fraction_bits = 0 if grid.dtype == ir.INT8 else 15
    fixed = np.rint(factor * 2**fraction_bits)
    if factor.size > 1:
        steps, multiplier = grid.steps(code), operands.constant(fixed, ir.INT32)
        term = steps.mul_shift(multiplier, fraction_bits) if fraction_bits else steps * multiplier
    else:
        rescale = ir.Rescale.by(abs(fixed.item()) / 2**fraction_bits, ir.INT32)
        term = code.rescale(rescale, grid.zero_point)
        if fixed.item() < 0:
            return (0 if total is None else total) - term
    return term if total is None else total + term
