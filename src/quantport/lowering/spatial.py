"""Between PyTorch's channels-first images and signals, and the IR's NHWC."""

from collections.abc import Sequence

from quantport import ir
from quantport.lowering.builder import Builder


def to_nhwc(b: Builder, x: ir.Tensor, dims: int) -> ir.Tensor:
    """From (N, C, *sizes) or (C, *sizes), with `dims` sizes. A signal is one row high."""
    channels, *sizes = x.shape[-dims - 1 :]
    batch = x.shape[0] if x.rank == dims + 2 else 1
    return b.transpose(b.reshape(x, (batch, channels, *pair(sizes, dims, 1))), (0, 2, 3, 1))


def from_nhwc(b: Builder, x: ir.Tensor) -> ir.Tensor:
    return b.reshape(b.transpose(x, (0, 3, 1, 2)), b.shape)


def pair(values: Sequence[int] | int, dims: int, neutral: int) -> tuple[int, int]:
    """An option for each of `dims` axes, or one for all, as (height, width)."""
    each = [values] if isinstance(values, int) else list(values)
    height, width = [neutral] * (2 - dims) + each * (dims // len(each))
    return height, width
