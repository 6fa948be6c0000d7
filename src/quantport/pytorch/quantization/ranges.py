"""Ways to choose the range of an activation from the values that calibration saw."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantport.pytorch.quantization.schemes import CodeFormat

# Takes distinct values in rising order, and how often each was seen.
Method = Callable[[Tensor, Tensor, CodeFormat], tuple[float, float]]

_TAIL = 1e-4


def min_max(values: Tensor, counts: Tensor, form: CodeFormat) -> tuple[float, float]:
    return float(values[0]), float(values[-1])


def percentile(values: Tensor, counts: Tensor, form: CodeFormat) -> tuple[float, float]:
    """Clips one in 10,000 values at each end. Zeros are exact in any range, so do not count."""
    share = (counts * (values != 0)).cumsum(0)
    bounds = torch.searchsorted(share, share[-1] * torch.tensor([_TAIL, 1 - _TAIL]))
    return float(values[bounds[0]]), float(values[bounds[1]])


def least_error(values: Tensor, counts: Tensor, form: CodeFormat) -> tuple[float, float]:
    """The range with the least sum of squared errors, from clipping and from rounding."""
    fractions = torch.logspace(0, -8, 257, base=2, dtype=torch.float64)
    lows, highs = values[0].clamp(max=0) * fractions, values[-1].clamp(min=0) * fractions
    below = (lows[:, None] - values).clamp(min=0).square() @ counts
    above = (values - highs[:, None]).clamp(min=0).square() @ counts
    spans = 2 * torch.maximum(-lows[:, None], highs) if form.symmetric else highs - lows[:, None]
    rounding = counts[values != 0].sum() * (spans / form.steps).square() / 12
    low, high = divmod(int((below[:, None] + above + rounding).argmin()), len(fractions))
    return float(lows[low]), float(highs[high])


METHODS: dict[str, Method] = {
    "min-max": min_max,
    "percentile": percentile,
    "least-error": least_error,
}
