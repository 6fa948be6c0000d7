"""Adds up the differences between two versions of a tensor, sample by sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantport.report.verification import Agreement

Calls = Sequence[Sequence[np.ndarray]]  # the inputs, or the outputs, of each call in turn

# As a share of a tensor's own size. At 60 dB down, it is far below what 8-bit weights add.
NEGLIGIBLE = 1e-3


@dataclass
class Tally:
    step: float | None = None
    count: int = 0
    different: int = 0
    signal: float = 0.0  # sums of squares
    noise: float = 0.0
    largest_value: float = 0.0
    largest_difference: float = 0.0
    is_integer: bool = False

    @np.errstate(all="ignore")
    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        self.is_integer = expected.dtype.kind != "f"
        if expected.shape != actual.shape:  # nothing agrees
            actual = np.full(expected.shape, math.nan)
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
        difference = np.where(same, 0, abs(expected - actual))
        difference[np.isnan(difference)] = math.inf
        finite = np.where(np.isfinite(expected), abs(expected), 0)
        self.count += expected.size
        self.different += expected.size - int(np.count_nonzero(same))
        self.signal += power(finite)
        self.noise += power(difference)
        self.largest_value = float(finite.max(initial=self.largest_value))
        self.largest_difference = float(difference.max(initial=self.largest_difference))

    def agreement(self) -> Agreement:
        ratio = self.signal / self.noise if self.noise else math.inf
        snr_db = 10 * math.log10(ratio) if ratio else -math.inf
        identical = 1 - self.different / max(self.count, 1)
        return Agreement(identical, self.largest_difference, self.step, snr_db)


def power(x: np.ndarray) -> float:
    return float(np.square(x).sum())


def tallies(expected: Calls, actual: Calls, steps: Sequence[float | None] = ()) -> list[Tally]:
    """Adds up the differences of all calls, in one tally for each output."""
    result = [Tally(step) for step in steps or [None] * len(expected[0])]
    for calls in zip(expected, actual, strict=True):
        for tally, x, y in zip(result, *calls, strict=True):
            tally.add(x, y)
    return result
