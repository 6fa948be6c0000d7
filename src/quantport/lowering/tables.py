"""Functions of an int16, too large to list, as sums of interpolated tables.

One table serves a gentle curve. Where it misses, at a kink, a pole or a jump, further tables
zoom in on the place and add what is missing. The closest zoom has a point for every code, so any
function can be met, and each is checked on all 65,536 codes.
"""

import math
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.ir.builder import Body
from quantport.ir.expr import INTERPOLATION_BITS, INTERPOLATION_POINTS
from quantport.lowering.qparams import QParams

CODES = np.arange(-(2**15), 2**15)
ZOOMS = range(INTERPOLATION_BITS + 1)
LARGEST = 2**15 - 1  # the limit on a table's entries and on its slopes
TOLERANCE = 1.5  # in table units, so that a result rounded to int16 is within two steps


class _Interpolation(NamedTuple):
    """`points * gain`, spread over the `2**16 >> zoom` codes about `centre`, and level beyond."""

    points: np.ndarray
    gain: int
    centre: int
    zoom: int

    def __call__(self, code: ir.Expr) -> ir.Expr:
        if self.zoom:
            offset = code.cast(ir.INT32) - self.centre if self.centre else code
            code = offset.rescale(ir.Rescale.by(2**self.zoom, ir.INT16))
        value = code.interpolate(self.points)
        return value * self.gain if self.gain > 1 else value

    def values(self) -> np.ndarray:
        """The table's result for each code, in table units."""
        return self(ir.operand(0, ir.INT16)).evaluate([CODES]) / 2**INTERPOLATION_BITS


def int16_table(values: np.ndarray, qparams: QParams) -> Body:
    """An expression for `values[code + 32768]`, quantized with `qparams`."""
    real = np.nan_to_num(values).clip(*qparams.decode([qparams.low, qparams.high]).tolist())
    codes = (real / qparams.scale + qparams.zero_point).clip(qparams.low, qparams.high)
    if qparams.dtype == ir.INT16:  # a table of the codes themselves is one operation on an NPU
        unit, tolerance = 1.0, TOLERANCE
    else:  # a quarter of a step, where sixteen bits can resolve that
        unit = 2.0 ** math.ceil(math.log2(max(np.abs(codes).max(), 1) / LARGEST))
        tolerance = max(TOLERANCE, 0.25 / unit)
    tables = _fit(codes / unit, tolerance)
    reached = np.sum([table.values() for table in tables], axis=0) * unit
    inside = qparams.low <= reached.min() and reached.max() <= qparams.high
    bounds = None if inside else (qparams.low, qparams.high)
    rescale = ir.Rescale.by(unit / 2**INTERPOLATION_BITS, qparams.dtype, bounds=bounds)
    return lambda code: reduce(add, (table(code) for table in tables)).rescale(rescale)


def _fit(wanted: np.ndarray, tolerance: float) -> list[_Interpolation]:
    def rank(table: _Interpolation) -> tuple[int, float]:
        """A table is better if its first miss comes later, or else if that miss is smaller."""
        errors = np.abs(missing - table.values())
        misses = np.flatnonzero(errors > tolerance)
        return (int(misses[0]), -errors[misses[0]]) if len(misses) else (len(CODES), 0)

    missing, tables = wanted, [_through(wanted, 0, 0)]
    if rank(tables[0])[0] < len(CODES):
        tables = [_where_it_varies(wanted)]
    while True:
        missing = missing - tables[-1].values()
        misses = CODES[np.abs(missing) > tolerance]
        if not len(misses):
            return tables
        options = [_correction(missing, int(misses[0]), zoom) for zoom in reversed(ZOOMS[1:])]
        tables.append(max(options, key=rank))


def _where_it_varies(wanted: np.ndarray) -> _Interpolation:
    """A table that leaves out the level stretches at both ends."""
    first = CODES[np.argmax(np.abs(wanted - wanted[0]) > 0.25)]
    last = CODES[-1 - np.argmax(np.abs(wanted - wanted[-1])[::-1] > 0.25)]
    zoom = max(zoom for zoom in ZOOMS if not zoom or (last - first + 8) << zoom < 0.98 * 2**16)
    return _through(wanted, int(first + last) // 2 if zoom else 0, zoom)


def _correction(missing: np.ndarray, start: int, zoom: int) -> _Interpolation:
    """A table that starts just before the code `start`, and is zero beyond its own stretch."""
    spacing = 2 ** (INTERPOLATION_BITS - zoom)
    centre = (start // spacing + INTERPOLATION_POINTS // 2 - 2) * spacing
    return _through(missing, centre, zoom, fades=True)


def _through(wanted: np.ndarray, centre: int, zoom: int, *, fades: bool = False) -> _Interpolation:
    """The table that follows `wanted`; one that `fades` starts and finishes at zero."""
    spacing = 2 ** (INTERPOLATION_BITS - zoom)
    halves = centre + spacing / 2 * np.arange(1 - INTERPOLATION_POINTS, INTERPOLATION_POINTS)
    # The last point lies one past the highest code.
    samples = np.interp(
        halves, np.append(CODES, 2**15), np.append(wanted, 2 * wanted[-1] - wanted[-2])
    )
    points = samples[::2]
    # Chords lie to one side of a steady bend. Moving the points evens that out.
    sag = np.pad(samples[1::2] - (points[:-1] + points[1:]) / 2, 1)
    points = points + 2 / 3 * np.median([sag[:-1], sag[1:], np.zeros_like(points)], axis=0)
    points = points.clip(wanted.min(), wanted.max())
    if fades:
        points[[0, -2, -1]] = 0
    gain = 1
    while not _fits(entries := np.rint(points / gain)):
        gain *= 2
    return _Interpolation(entries.astype(np.int16), gain, centre, zoom)


def _fits(entries: np.ndarray) -> bool:
    return max(entries.max(), -1 - entries.min(), np.abs(np.diff(entries)).max()) <= LARGEST
