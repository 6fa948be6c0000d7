"""Chooses scales and zero points from a tensor's values, in plain ATen."""

from typing import NamedTuple

import torch
from torch import Tensor


class Range(NamedTuple):
    """A range that includes zero. Each method gives scales, and zero points as floats."""

    least: Tensor
    most: Tensor

    @classmethod
    def of(cls, x: Tensor, axes: list[int], keepdim: bool = False) -> "Range":
        return cls(x.amin(axes, keepdim).clamp(max=0), x.amax(axes, keepdim).clamp(min=0))

    def asymmetric(self, low: int, high: int, eps: float) -> tuple[Tensor, Tensor]:
        scale = ((self.most - self.least) / (high - low)).clamp(min=eps)
        return scale, (low - (self.least / scale).round()).clamp(low, high)

    def symmetric(self, below: float, above: float, eps: float, zero: int) -> tuple[Tensor, Tensor]:
        """`below` and `above` count the steps on either side of the zero point."""
        scale = torch.maximum(self.least / -below, self.most / above).clamp(min=eps)
        return scale, torch.full_like(scale, zero)
