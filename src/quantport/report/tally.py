"""Adds up the differences between two versions of a tensor, sample by sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantport.report.replay import Calls
from quantport.report.verification import Agreement

# Of a tensor's own size. At 60 dB down, a difference is far below what 8-bit weights add.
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

    def add(self, expected: Tensor, actual: Tensor) -> None:
        if expected.shape != actual.shape:  # nothing agrees
            actual = torch.full(expected.shape, math.nan)
        if not expected.numel():
            return
        expected, actual = expected.detach().double(), actual.detach().double()
        same = torch.isclose(expected, actual, rtol=0, atol=0, equal_nan=True)
        difference = (expected - actual).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        finite = expected.nan_to_num(0, 0, 0)
        self.count += expected.numel()
        self.different += int(same.logical_not().sum())
        self.signal += float(finite.square().sum())
        self.noise += float(difference.square().sum())
        self.largest_value = max(self.largest_value, float(finite.abs().max()))
        self.largest_difference = max(self.largest_difference, float(difference.max()))

    def agreement(self) -> Agreement:
        ratio = self.signal / self.noise if self.noise else math.inf
        return Agreement(
            identical=1 - self.different / max(self.count, 1),
            largest_difference=self.largest_difference,
            step=self.step,
            snr_db=10 * math.log10(ratio) if ratio else -math.inf,
        )


def tallies(expected: Calls, actual: Calls, steps: Sequence[float | None]) -> list[Tally]:
    """One for each output."""
    result = [Tally(step) for step in steps]
    for calls in zip(expected, actual, strict=True):
        for tally, x, y in zip(result, *calls, strict=True):
            tally.add(x, y)
    return result
