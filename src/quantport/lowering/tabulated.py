"""Any function of one quantized tensor, given by its value for every code.

The reader of a model evaluates the function, so no function needs a lowering of its own.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.floats import clamp
from quantport.lowering.qparams import QParams
from quantport.lowering.tables import int16_table
from quantport.lowering.values import Quantized, Value

MASKING = -1e4  # an attention score this low stands for minus infinity
ENDLESS = 1e35  # the scale of a mask that adds minus infinity itself; others stay under 1e30
FLOAT32_NOISE = 2**-21  # the error of a few operations, relative to the largest value


class _ClampedLine(NamedTuple):
    """`clamp(real * slope + offset, low, high)`."""

    slope: float
    offset: float
    low: float
    high: float


class Tabulated(Value):
    def __init__(self, b: LayerBuilder, source: Quantized, values: np.ndarray) -> None:
        """`values` is the function of `source.qparams.all_values()`, as float64."""
        self.b, self.source, self.values, self.shape = b, source, values, source.shape

    @cached_property
    def line(self) -> _ClampedLine | None:
        """The function as a clamped line, if it is one. A line needs no table."""
        x, y = self.source.qparams.all_values().astype(np.float64), self.values
        low, high = y.min(), y.max()
        inside = np.flatnonzero((low < y) & (y < high))
        if len(inside) < 2 or not np.isfinite(y).all():
            return None
        first, last = inside[[0, -1]]
        slope = (y[last] - y[first]) / (x[last] - x[first])
        offset = y[first] - slope * x[first]
        noise = FLOAT32_NOISE * np.abs(y).max()
        # Snapping to an exact identity lets a plain clamp keep its codes.
        slope = 1.0 if abs(slope - 1) < FLOAT32_NOISE else slope
        offset = 0.0 if abs(offset) < noise else offset
        straight = x * slope + offset
        if np.abs(np.clip(straight, low, high) - y).max() > 2 * noise:
            return None
        low = low if straight.min() < low - 2 * noise else -np.inf
        high = high if straight.max() > high + 2 * noise else np.inf
        return _ClampedLine(float(slope), float(offset), float(low), float(high))

    def unclamped(self) -> Affine | None:
        line = self.line
        if line is None or np.isfinite([line.low, line.high]).any():
            return None
        return self._affine(line)

    def exact(self) -> Quantized | None:
        levels = np.unique(self.values).tolist()
        if len(levels) == 2 and levels[0] <= MASKING and levels[1] == 0:  # an additive mask
            depth = ENDLESS if np.isinf(levels[0]) else min(-levels[0], 1e30)
            return self.rounded(self.b, QParams.spanning(-1, 0, depth))
        if not self.line or self.line.slope <= 0 or self.line.offset:
            return None
        qparams = self._scaled(self.line)
        bounds = [bound / qparams.scale for bound in self.line[2:] if np.isfinite(bound)]
        if not np.allclose(bounds, np.rint(bounds), rtol=FLOAT32_NOISE, atol=0):
            return None
        return self.rounded(self.b, qparams.clamped(self.line.low, self.line.high))

    def quantize(self, qparams: QParams) -> ir.Tensor:
        if line := self.line:
            qparams = qparams.clamped(line.low, line.high)
            if line.slope <= 0 or line.offset:
                return self._affine(line).quantize(qparams)
            return Quantized(self.b, self.source.tensor, self._scaled(line)).quantize(qparams)
        if self.source.qparams.dtype == ir.INT8:
            table = qparams.encode(self.values)
            return self.b.map(lambda x: x.lookup(table), self.source.tensor)
        return self.b.map(int16_table(self.values, qparams), self.source.tensor)

    def floats(self) -> ir.Tensor:
        if line := self.line:

            def body(x: ir.Expr) -> ir.Expr:
                real = self._scaled(line).to_float(x)
                return clamp(real + line.offset if line.offset else real, line.low, line.high)

            return self.b.map(body, self.source.tensor)
        if self.source.qparams.dtype == ir.INT8:
            return self.b.map(lambda x: x.lookup(self.float32), self.source.tensor)
        return self.as_int16().floats()

    @property
    def float32(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self.values.astype(np.float32)

    def as_int16(self) -> Quantized:
        """For a reader that names no quantization parameters."""
        largest = float(np.abs(self.float32[np.isfinite(self.float32)]).max())
        return self.rounded(self.b, QParams.int16(largest or 1.0))

    def _scaled(self, line: _ClampedLine) -> QParams:
        return replace(self.source.qparams, scale=self.source.qparams.scale * line.slope)

    def _affine(self, line: _ClampedLine) -> Affine:
        return Affine(self.b, [Term(self.source, np.array(line.slope))], np.array(line.offset))
