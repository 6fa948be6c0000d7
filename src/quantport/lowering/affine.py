"""Sums of quantized tensors with constant factors: add, subtract, scale, batch norm."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Quantized, Value

# The int32 sum keeps two bits spare, which TOSA's RESCALE asks of its input.
SUM_BITS = 29
# An NPU adds two tensors in one pass if the smaller factor is a multiple of the larger / PARTS.
# For int8 both factors are also whole numbers, so that C needs no long multiply.
PARTS = {ir.INT8: 2**19, ir.INT16: 2**14}
LARGEST_NUDGE = 1 / 8  # the most that adjusting the factors may change a result, in steps


class Term(NamedTuple):
    source: Quantized
    factor: np.ndarray = np.array(1.0)

    @property
    def step(self) -> np.ndarray:
        """What one step of the source adds to the sum."""
        return self.factor * self.source.qparams.scale


class Affine(Value):
    """`sum(source * factor for source, factor in terms) + offset`, all broadcast."""

    def __init__(self, b: LayerBuilder, terms: list[Term], offset: ArrayLike = 0.0) -> None:
        self.b, self.terms, self.offset = b, terms, np.asarray(offset)
        parts = [part.shape for term in self.terms for part in term]
        self.shape = np.broadcast_shapes(self.offset.shape, *parts)

    def scaled(self, b: LayerBuilder, factor: np.ndarray) -> "Affine":
        terms = [Term(term.source, term.factor * factor) for term in self.terms]
        return Affine(b, terms, self.offset * factor if self.offset.any() else self.offset)

    def plus(self, b: LayerBuilder, other: "Affine") -> "Affine":
        return Affine(b, self.terms + other.terms, self.offset + other.offset)

    def quantize(self, qparams: QParams) -> ir.Tensor:
        reach = sum(np.abs(term.step).max() * term.source.qparams.reach for term in self.terms)
        # Past this an offset saturates the result anyway, and would only cost precision.
        limit = reach + qparams.reach * qparams.scale
        offset = np.clip(self.offset, -limit, limit)
        steps = max(1.0, (reach + np.abs(offset).max()) / qparams.scale)
        unit = qparams.scale / 2 ** (SUM_BITS - math.ceil(math.log2(steps)))
        if _is_too_coarse(unit, self.terms, qparams):
            return super().quantize(qparams)

        # Starting with a positive term spares a negation.
        terms = sorted(self.terms, key=lambda term: bool(np.all(term.factor < 0)))
        pair = None if offset.any() else _paired(terms, unit, qparams)
        unit, factors = pair or (unit, [term.step / unit for term in terms])

        operands = ir.Operands()
        total = None
        for term, factor in zip(terms, factors, strict=True):
            total = _accumulate(operands, total, term.source, factor)
        assert total is not None, "a sum of constants is folded before it gets here"
        if offset.any() or offset.size > 1:
            total += operands.constant(np.rint(offset / unit), ir.INT32)
        result = operands.map(self.b, total.rescale(qparams.rescale(unit)))
        return self.b.reshape(result, self.shape)

    def floats(self) -> ir.Tensor:
        operands = ir.Operands()
        total = operands.constant(self.offset, ir.FLOAT32)
        for term in self.terms:
            steps = term.source.qparams.steps(operands.read(term.source.tensor))
            total += steps.cast(ir.FLOAT32) * operands.constant(term.step, ir.FLOAT32)
        return self.b.reshape(operands.map(self.b, total), self.shape)


def _is_too_coarse(unit: float, terms: list[Term], qparams: QParams) -> bool:
    """Whether a huge term, such as a mask, leaves too few bits for the others.

    A tiny output scale alone, as after a ReLU that never fired, does not: the terms are no finer.
    """
    # Rounding a byte's factor costs up to 128 units, and rounding any other term one.
    error = unit * sum(128 if term.source.qparams.dtype == ir.INT8 else 1 for term in terms)
    finest = min(np.abs(term.step).min(initial=np.inf, where=term.step != 0) for term in terms)
    return bool(error > max(qparams.scale, finest / 16))


def _paired(
    terms: list[Term], unit: float, qparams: QParams
) -> tuple[float, list[np.ndarray]] | None:
    """A unit for the sum of two tensors, and their factors in that unit, that satisfy `PARTS`."""
    if len(terms) != 2 or any(term.step.size > 1 or not term.step.any() for term in terms):
        return None
    dtype, other = (term.source.qparams.dtype for term in terms)
    if dtype != other or dtype not in PARTS:
        return None
    steps = np.array([term.step.item() for term in terms])
    if dtype == ir.INT16:
        unit = np.abs(steps).max() / PARTS[dtype]
        factors, error = steps / unit, 0.5
    else:
        unit /= 2  # whole factors need the precision, and the sum has a bit to spare
        reaches = np.array([term.source.qparams.reach for term in terms])
        factors, error = _whole_factors(steps / unit, reaches)
    return (unit, list(factors)) if error * unit <= LARGEST_NUDGE * qparams.scale else None


def _whole_factors(ideal: np.ndarray, reaches: np.ndarray) -> tuple[np.ndarray, float]:
    """The nearest whole factors that satisfy `PARTS`, and the most that they change the sum."""
    sizes = np.abs(ideal)
    larger = (round(sizes.max()) + np.arange(-2048, 2049)).clip(1)
    least_part = larger // np.gcd(larger, PARTS[ir.INT8])
    smaller = np.rint(sizes.min() / least_part) * least_part
    options = np.stack([larger, smaller] if sizes[0] >= sizes[1] else [smaller, larger], axis=1)
    errors = np.abs(options - sizes) @ reaches
    return options[errors.argmin()] * np.sign(ideal), errors.min()


def _accumulate(
    operands: ir.Operands, total: ir.Expr | None, source: Quantized, factor: np.ndarray
) -> ir.Expr:
    """`total + (source - zero_point) * factor`."""
    code, qparams = operands.read(source.tensor), source.qparams
    # A whole factor is precise enough for a byte, and spares the kernel a long multiply.
    fraction_bits = 0 if qparams.dtype == ir.INT8 else 15
    fixed = np.rint(factor * 2**fraction_bits)
    if factor.size > 1:
        steps, multiplier = qparams.steps(code), operands.constant(fixed, ir.INT32)
        term = steps.mul_shift(multiplier, fraction_bits) if fraction_bits else steps * multiplier
    else:
        rescale = ir.Rescale.by(abs(fixed.item()) / 2**fraction_bits, ir.INT32)
        term = code.rescale(rescale, qparams.zero_point)
        if fixed.item() < 0:
            return (0 if total is None else total) - term
    return term if total is None else total + term
