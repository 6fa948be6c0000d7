"""The canonical operators, and functions that express any quantization with them."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantport.errors import QuantportError
from quantport.pytorch.compat import decomposed

DEQUANTIZERS = frozenset(
    getattr(decomposed, f"dequantize_per_{unit}").default
    for unit in ("tensor", "channel", "token", "channel_group")
)
CANONICAL = DEQUANTIZERS | {
    getattr(decomposed, f"quantize_per_{unit}").default for unit in ("tensor", "channel", "token")
}

Scale = Tensor | float
ZeroPoint = Tensor | int | None
Bounds = Sequence[Any]  # quant_min and quant_max


def is_known(x: Any) -> bool:
    """Whether the values of `x` can be read. A tensor that is being traced has none."""
    return not isinstance(x, Tensor) or type(x) in (Tensor, nn.Parameter)


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`x.to(dtype)`, but with no node in a traced graph if the type is right already."""
    return x if dtype in (None, x.dtype) else x.to(dtype)


def quantize(
    x: Tensor,
    scale: Scale,
    zero_point: ZeroPoint,
    dtype: torch.dtype,
    bounds: Bounds = (None, None),
    blocks: Sequence[int] | None = None,
) -> Tensor:
    """`clamp(round(x / scale) + zero_point)`.

    `blocks` counts the scales along each axis of `x`. Without it, there is one for all of `x`.
    """
    is_byte = dtype.itemsize == 1 and _is_unsigned(dtype)  # narrower types are stored as uint8
    codes = (*limits(dtype, bounds), torch.uint8 if is_byte else dtype)
    x = cast(x, torch.float32)
    parts = _Blocks(x, blocks, scale, zero_point)
    if parts.is_uniform:
        return decomposed.quantize_per_tensor.default(x, *parts.numbers(), *codes)
    if parts.axis is not None:
        return decomposed.quantize_per_channel.default(x, *parts.shaped(-1), parts.axis, *codes)
    if parts.is_static:
        return parts.by_rows(
            lambda rows: decomposed.quantize_per_channel.default(rows, *parts.shaped(-1), 0, *codes)
        )
    return parts.by_tokens(decomposed.quantize_per_token.default, *codes)


def dequantize(
    x: Tensor,
    scale: Scale,
    zero_point: ZeroPoint = None,
    bounds: Bounds = (None, None),
    blocks: Sequence[int] | None = None,
) -> Tensor:
    """`(x - zero_point) * scale` in float32, with `blocks` as in `quantize`."""
    if isinstance(zero_point, Tensor) and not _is_whole(zero_point):
        offsets = _Blocks(x, blocks, zero_point.reshape(-1) * torch.as_tensor(scale).reshape(-1), 0)
        return dequantize(x, scale, None, bounds, blocks) - offsets.spread()
    codes = (*limits(x.dtype, bounds), x.dtype)
    parts = _Blocks(x, blocks, scale, zero_point)
    if parts.is_uniform:
        return decomposed.dequantize_per_tensor.default(x, *parts.numbers(), *codes)
    if not parts.is_static:
        return parts.by_tokens(decomposed.dequantize_per_token.default, *codes, torch.float32)

    def parameters(*shape: int) -> tuple[Tensor, Tensor | None]:
        scales, zero_points = parts.shaped(*shape)
        return scales, zero_points if zero_points.any() else None

    per_channel = decomposed.dequantize_per_channel.default
    if parts.axis is not None:
        return per_channel(x, *parameters(-1), parts.axis, *codes)
    if is_known(x) and x.dim() == 2 and parts.counts[0] == len(x) and parts.sizes[1] > 1:
        return decomposed.dequantize_per_channel_group.default(
            x, *parameters(*parts.counts), *codes, parts.sizes[1], torch.float32
        )
    return parts.by_rows(lambda rows: per_channel(rows, *parameters(-1), 0, *codes))


def along(x: Tensor, axis: int, scale: Scale) -> list[int]:
    """The `blocks` for scales that vary along one axis."""
    blocks = [1] * x.dim()
    blocks[axis] = scale.numel() if isinstance(scale, Tensor) else 1
    return blocks


def _is_unsigned(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.uint")


def limits(dtype: torch.dtype, bounds: Bounds) -> tuple[int, int]:
    """The bounds, and the type's own where one is missing or is computed at run time."""
    if not (width := re.fullmatch(r"torch\.u?int(\d+)", str(dtype))):
        raise QuantportError(f"codes of type {dtype} are not supported. Quantize to integers.")
    count = 2 ** int(width[1])
    least = 0 if _is_unsigned(dtype) else -count // 2
    low, high = (bound if is_known(bound) else None for bound in bounds)
    return least if low is None else int(low), least + count - 1 if high is None else int(high)


def _is_whole(x: Tensor) -> bool:
    return not x.is_floating_point() or (is_known(x) and torch.equal(x, x.round()))


class _Blocks:
    """A tensor cut into equal blocks, each with its scale and zero point."""

    def __init__(
        self, x: Tensor, counts: Sequence[int] | None, scale: Scale, zero_point: ZeroPoint
    ) -> None:
        self.x, self.scale = x, scale
        self.zero_point = 0 if zero_point is None else zero_point
        self.counts = list(counts or [1] * x.dim())
        self.sizes = [size // count for size, count in zip(x.shape, self.counts, strict=True)]
        self.is_static = is_known(scale) and is_known(zero_point)
        cut = [axis for axis, count in enumerate(self.counts) if count != 1]
        self.is_uniform = self.is_static and not cut
        is_per_channel = self.is_static and len(cut) == 1 and self.sizes[cut[0]] == 1
        self.axis = cut[0] if is_per_channel else None

    def numbers(self) -> tuple[float, int]:
        return float(self.scale), int(self.zero_point)

    def shaped(self, *shape: int) -> tuple[Tensor, Tensor]:
        """The scales as float32 and the zero points as int64."""
        scales = cast(torch.as_tensor(self.scale), torch.float32).reshape(shape)
        zero_points = self.zero_point
        if not isinstance(zero_points, Tensor):
            return scales, torch.full_like(scales, zero_points, dtype=torch.int64)
        return scales, cast(zero_points, torch.int64).reshape(shape)

    def spread(self) -> Tensor:
        """The scale of each element."""
        scales = self.shaped(*_interleaved(self.counts, [1] * self.x.dim()))[0]
        return scales.expand(_interleaved(self.counts, self.sizes)).reshape(self.x.shape)

    def by_rows(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `function` to a matrix that has each block as a row."""
        x, rank, length = self.x, self.x.dim(), math.prod(self.sizes)
        first = next((axis for axis in range(rank) if self.sizes[axis] != 1), rank)
        if all(count == 1 for count in self.counts[first + 1 :]):  # each block is contiguous
            return function(x.reshape(-1, length)).reshape(x.shape)
        split = x.reshape(_interleaved(self.counts, self.sizes))
        rows = split.permute(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(-1, length)
        result = function(rows).reshape(*self.counts, *self.sizes)
        return result.permute(_interleaved(range(rank), range(rank, 2 * rank))).reshape(x.shape)

    def by_tokens(self, operator: Callable[..., Tensor], *rest: Any) -> Tensor:
        if self.counts == [*self.x.shape[:-1], 1]:
            return operator(self.x, *self.shaped(*self.counts), *rest)
        return self.by_rows(lambda rows: operator(rows, *self.shaped(-1, 1), *rest))


def _interleaved(evens: Sequence[int], odds: Sequence[int]) -> list[int]:
    return [item for pair in zip(evens, odds, strict=True) for item in pair]
