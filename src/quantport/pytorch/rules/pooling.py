"""Max and average pooling, fixed and adaptive."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.spatial import from_nhwc, pair, to_nhwc
from quantport.lowering.values import Deferred, Floats, Value, moved, small_integers
from quantport.pytorch.rules.indexing import gathered

aten = torch.ops.aten
Sizes = Sequence[int]


def _dims(b: Builder) -> int:
    return 1 if "1d" in str(b.node.target) else 2


def _sizes(b: Builder, shape: ir.Shape) -> tuple[int, int]:
    return pair(shape[-_dims(b) :], _dims(b), 1)


def _window(
    b: Builder, x: Value, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes
) -> ir.Window:
    """Pads the far edges as much as the last window needs, which covers `ceil_mode`."""
    dims = _dims(b)
    window = ir.Window(
        pair(kernel, dims, 1), pair(stride or kernel, dims, 1), pair(dilation, dims, 1)
    )
    axes = zip(
        _sizes(b, x.shape),
        _sizes(b, b.shape),
        pair(pad, dims, 0),
        window.stride,
        window.span,
        strict=True,
    )
    rows, columns = (
        (before, max(0, (outputs - 1) * step + span - size - before))
        for size, outputs, before, step, span in axes
    )
    return replace(window, padding=(rows, columns))


@rule(aten.max_pool1d, aten.max_pool2d)
def max_pool(b: Builder, x: Value, *options: Any) -> Value:
    pool = ir.Pool("max", _window(b, x, *options[:4]))
    return moved(b, x, lambda tensor: from_nhwc(b, b.add(pool, to_nhwc(b, tensor, _dims(b)))))


@rule(aten.max_pool2d_with_indices.default)
def max_pool_values(b: Builder, x: Value, *options: Any) -> list[Value]:
    return [max_pool(b, x, *options)]


@rule(aten.avg_pool1d.default, aten.avg_pool2d.default)
def average_pool(
    b: Builder,
    x: Value,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    window = _window(b, x, kernel, stride, padding, [1])
    counts = []
    for axis, (size, outputs) in enumerate(
        zip(_sizes(b, x.shape), _sizes(b, b.shape), strict=True)
    ):
        before = window.padding[axis][0]
        starts = np.arange(outputs) * window.stride[axis] - before
        # What `ceil_mode` adds beyond the stated padding never counts.
        counted = (-before, size + before) if count_padding else (0, size)
        counts.append(np.clip(starts + window.kernel[axis], *counted) - np.clip(starts, *counted))
    divisors = np.array(divisor) if divisor else np.outer(*counts)
    return _average(b, x, window, divisors, lambda tensor, _: to_nhwc(b, tensor, _dims(b)))


@rule(
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten._adaptive_avg_pool2d.default,
)
def adaptive_average_pool(b: Builder, x: Value, _: Sizes) -> Value:
    bins = _Bins(b, x)
    return _average(
        b, x, bins.window, np.outer(*(ends - starts for starts, ends in bins.edges)), bins.spread
    )


@rule(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d.default)
def adaptive_max_pool(b: Builder, x: Value, _: Sizes) -> list[Value]:
    bins = _Bins(b, x)

    def pool(tensor: ir.Tensor) -> ir.Tensor:
        least = -np.inf if tensor.dtype == ir.FLOAT32 else ir.limits(tensor.dtype)[0]
        return from_nhwc(b, b.add(ir.Pool("max", bins.window), bins.spread(tensor, least)))

    return [moved(b, x, pool)]


class _Bins:
    """The windows of an adaptive pool. Uneven ones are copied side by side, filled to one size."""

    def __init__(self, b: Builder, x: Value) -> None:
        self.b = b
        self.edges: list[tuple[np.ndarray, np.ndarray]] = []
        self.picks: list[np.ndarray | None] = []
        kernel, stride = [], []
        for size, outputs in zip(_sizes(b, x.shape), _sizes(b, b.shape), strict=True):
            index = np.arange(outputs)
            starts, ends = index * size // outputs, -(-(index + 1) * size // outputs)
            length = int((ends - starts).max())
            step = int(starts[1]) if outputs > 1 else length
            even = step > 0 and (starts == index * step).all() and (ends == starts + length).all()
            members = starts[:, None] + np.arange(length)
            self.edges.append((starts, ends))
            self.picks.append(None if even else np.where(members < ends[:, None], members, size))
            kernel.append(length)
            stride.append(step if even else length)
        self.window = ir.Window(pair(kernel, 2, 1), pair(stride, 2, 1))

    def spread(self, tensor: ir.Tensor, fill: float) -> ir.Tensor:
        b = self.b
        tensor = to_nhwc(b, tensor, _dims(b))
        for axis, picks in enumerate(self.picks, start=1):
            if picks is not None:
                padded = b.add(ir.Pad(tuple((0, int(i == axis)) for i in range(4)), fill), tensor)
                tensor = gathered(b, padded, axis, picks.ravel())
        return tensor


def _average(
    b: Builder,
    x: Value,
    window: ir.Window,
    divisors: np.ndarray,
    arrange: Callable[[ir.Tensor, float], ir.Tensor],  # to NHWC, given what stands for zero
) -> Value:
    share = 1 / (divisors[..., None] if np.ptp(divisors) else np.array(divisors.flat[0]))

    def in_float() -> ir.Tensor:
        sums = b.add(ir.Pool("sum", window), arrange(x.floats(), 0.0))
        shares = ir.Tensor.constant(np.asarray(share, np.float32))
        return from_nhwc(b, b.map(lambda total, factor: total * factor, sums, shares))

    codes = small_integers(x)
    if codes is None:
        return Floats(b, in_float())
    codes = codes.for_kernels()
    scale, zero_point = codes.grid.scale, codes.grid.zero_point

    def on_grid(grid: Grid) -> ir.Tensor:
        pool = ir.Pool("sum", window, zero_point, grid.rescale(scale * share))
        return from_nhwc(b, b.add(pool, arrange(codes.tensor, zero_point)))

    return Deferred(b.shape, on_grid, in_float)
