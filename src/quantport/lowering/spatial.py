"""Converts between channels-first images or signals and the IR's NHWC.

`dims` is the number of spatial axes, 1 or 2. The IR holds a signal as an image one row high.
"""

from collections.abc import Sequence

from quantport import ir
from quantport.lowering.builder import LayerBuilder


def to_nhwc(b: LayerBuilder, x: ir.Tensor, dims: int) -> ir.Tensor:
    """From (N, C, *sizes) or (C, *sizes)."""
    batch = x.shape[0] if x.rank == dims + 2 else 1
    image = b.reshape(x, (batch, x.shape[-dims - 1], *image_size(x.shape, dims)))
    return b.transpose(image, (0, 2, 3, 1))


def from_nhwc(b: LayerBuilder, x: ir.Tensor) -> ir.Tensor:
    return b.result(b.transpose(x, (0, 3, 1, 2)))


def image_size(shape: Sequence[int], dims: int) -> tuple[int, int]:
    """The height and width of a channels-first shape."""
    return shape[-2] if dims == 2 else 1, shape[-1]
