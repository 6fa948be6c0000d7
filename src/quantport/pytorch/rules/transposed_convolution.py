"""Transposed convolutions."""

from collections.abc import Sequence

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.registry import rule
from quantport.lowering.spatial import from_nhwc, pair, to_nhwc
from quantport.lowering.values import Constant, Value
from quantport.lowering.weighted_sum import Core, weighted_sum

aten = torch.ops.aten


@rule(aten.conv_transpose1d.default, aten.conv_transpose2d.input)
def transposed_convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    _output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Value:
    """A plain convolution for each phase of the stride, interleaved. No input is zero-stuffed."""
    dims, outputs = len(weight.shape) - 2, weight.shape[1]  # outputs of one group
    kernel, (down, across) = pair(weight.shape[2:], dims, 1), pair(stride, dims, 1)
    axes = [
        _Phases(*options)
        for options in zip(
            kernel,
            (down, across),
            pair(dilation, dims, 1),
            pair(padding, dims, 0),
            pair(x.shape[-dims:], dims, 1),
            pair(b.shape[-dims:], dims, 1),
            strict=True,
        )
    ]
    rows, columns = axes

    def arrange(w: np.ndarray) -> np.ndarray:
        w = np.pad(w.reshape(groups, -1, outputs, *kernel), [(0, 0)] * 3 + [(0, 1)] * 2)
        w = w[:, :, :, rows.taps][..., columns.taps].transpose(0, 3, 5, 2, 4, 6, 1)
        return w.reshape(-1, *w.shape[4:])  # by group, row phase, column phase and output

    def apply(core: Core, tensor: ir.Tensor) -> ir.Tensor:
        phases = core(to_nhwc(b, tensor, dims))
        batch, height, width, _ = phases.shape
        phases = b.reshape(phases, (batch * height, width, groups, down, across, outputs))
        pixels = b.transpose(phases, (0, 3, 1, 4, 2, 5))
        pixels = b.reshape(pixels, (batch, height * down, width * across, groups * outputs))
        kept = (range(batch), rows.kept, columns.kept, range(groups * outputs))
        return from_nhwc(
            b, b.add(ir.Slice(kept), pixels) if tuple(map(len, kept)) != pixels.shape else pixels
        )

    if isinstance(bias, Constant):
        bias = Constant(b, bias.data.reshape(groups, 1, outputs).repeat(1, down * across, 1))
    window = ir.Window(
        (rows.taps.shape[1], columns.taps.shape[1]), padding=(rows.padding, columns.padding)
    )
    return weighted_sum(b, x, weight, bias, window, groups, arrange, apply)


class _Phases:
    """One axis of a transposed convolution: output `i * stride + phase` from inputs near `i`."""

    def __init__(
        self, kernel: int, stride: int, dilation: int, cropped: int, inputs: int, outputs: int
    ) -> None:
        length = -(-((kernel - 1) * dilation + 1) // stride)
        offsets = np.arange(stride)[:, None] + np.arange(length)[::-1] * stride
        tap, between = np.divmod(offsets, dilation)
        self.taps = np.where((between == 0) & (tap < kernel), tap, kernel)  # `kernel` is a zero
        skipped = min(cropped // stride, length - 1)
        first = cropped - skipped * stride
        self.kept = range(first, first + outputs)
        self.padding = (
            length - 1 - skipped,
            max(0, -(-self.kept.stop // stride) - inputs + skipped),
        )
