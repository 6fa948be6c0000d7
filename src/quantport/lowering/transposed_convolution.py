"""Transposed convolutions."""

import numpy as np

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.convolution import Convolve, weighted_sum
from quantport.lowering.spatial import from_nhwc, image_size, to_nhwc
from quantport.lowering.values import Constant, Value


def transposed_convolution(
    b: LayerBuilder, x: Value, weight: Value, bias: Value | None, window: ir.Window, groups: int = 1
) -> Value:
    """A plain convolution for each phase of the stride, interleaved. No input is zero-stuffed.

    `weight` is (inputs, outputs / groups, *kernel). The window's padding is cropped off the result.
    """
    dims, outputs = len(weight.shape) - 2, weight.shape[1]
    kernel, (down, across) = window.kernel, window.stride
    sizes = image_size(x.shape, dims), image_size(b.shape, dims)
    rows, columns = map(_Phases, kernel, window.stride, window.dilation, window.padding, *sizes)

    def arrange(w: np.ndarray) -> np.ndarray:
        w = np.pad(w.reshape(groups, -1, outputs, *kernel), [(0, 0)] * 3 + [(0, 1)] * 2)
        w = w[:, :, :, rows.taps][..., columns.taps].transpose(0, 3, 5, 2, 4, 6, 1)
        return w.reshape(-1, *w.shape[4:])  # by group, row phase, column phase and output

    def apply(convolve: Convolve, tensor: ir.Tensor) -> ir.Tensor:
        phases = convolve(to_nhwc(b, tensor, dims))
        batch, height, width, _ = phases.shape
        phases = b.reshape(phases, (batch * height, width, groups, down, across, outputs))
        pixels = b.transpose(phases, (0, 3, 1, 4, 2, 5))
        pixels = b.reshape(pixels, (batch, height * down, width * across, groups * outputs))
        kept = (range(batch), rows.kept, columns.kept, range(groups * outputs))
        is_cropped = tuple(map(len, kept)) != pixels.shape
        return from_nhwc(b, b.add(ir.Slice(kept), pixels) if is_cropped else pixels)

    if isinstance(bias, Constant):
        bias = Constant(b, bias.array.reshape(groups, 1, outputs).repeat(down * across, axis=1))
    lengths = rows.taps.shape[1], columns.taps.shape[1]
    window = ir.Window(lengths, padding=(rows.padding, columns.padding))
    return weighted_sum(b, x, weight, bias, window, groups, arrange, apply)


class _Phases:
    """One axis of a transposed convolution: output `i * stride + phase` from inputs near `i`."""

    def __init__(
        self, kernel: int, stride: int, dilation: int, crop: ir.Shape, inputs: int, outputs: int
    ) -> None:
        length = -(-((kernel - 1) * dilation + 1) // stride)
        offsets = np.arange(stride)[:, None] + np.arange(length)[::-1] * stride
        tap, between = np.divmod(offsets, dilation)
        self.taps = np.where((between == 0) & (tap < kernel), tap, kernel)  # `kernel` is a zero
        skipped = min(crop[0] // stride, length - 1)
        first = crop[0] - skipped * stride
        self.kept = range(first, first + outputs)
        after = max(0, -(-self.kept.stop // stride) - inputs + skipped)
        self.padding = length - 1 - skipped, after
