"""Max and average pooling, fixed and adaptive."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.indexing import gathered, padded_by_one
from quantport.lowering.qparams import QParams
from quantport.lowering.spatial import from_nhwc, image_size, to_nhwc
from quantport.lowering.values import Quantized, Value, integer_or_float


def _fitted(b: LayerBuilder, x: Value, window: ir.Window, dims: int) -> ir.Window:
    """Pads the far edges as much as the last window needs, whichever way the size was rounded."""
    sizes = image_size(x.shape, dims), image_size(b.shape, dims)
    axes = zip(*sizes, window.padding, window.stride, window.span, strict=True)
    rows, columns = (
        (before, max(0, (outputs - 1) * step + span - size - before))
        for size, outputs, (before, _), step, span in axes
    )
    return replace(window, padding=(rows, columns))


def max_pool(b: LayerBuilder, x: Value, window: ir.Window, dims: int = 2) -> Value:
    pool = ir.Pool("max", _fitted(b, x, window, dims))
    return x.moved(b, lambda tensor: from_nhwc(b, b.add(pool, to_nhwc(b, tensor, dims))))


def average_pool(
    b: LayerBuilder,
    x: Value,
    window: ir.Window,
    dims: int = 2,
    count_padding: bool = False,
    divisor: int | None = None,
) -> Value:
    counts = []
    sizes = zip(image_size(x.shape, dims), image_size(b.shape, dims), strict=True)
    for axis, (size, outputs) in enumerate(sizes):
        before, after = window.padding[axis]
        starts = np.arange(outputs) * window.stride[axis] - before
        # What `_fitted` adds beyond the stated padding never counts.
        counted = (-before, size + after) if count_padding else (0, size)
        counts.append(np.clip(starts + window.kernel[axis], *counted) - np.clip(starts, *counted))
    divisors = np.array(divisor) if divisor else np.outer(*counts)
    window = _fitted(b, x, window, dims)
    return _average(b, x, window, divisors, lambda tensor, _: to_nhwc(b, tensor, dims))


def adaptive_average_pool(b: LayerBuilder, x: Value, dims: int = 2) -> Value:
    bins = _Bins(b, x, dims)
    return _average(b, x, bins.window, np.outer(*bins.counts), bins.spread)


def adaptive_max_pool(b: LayerBuilder, x: Value, dims: int = 2) -> Value:
    bins = _Bins(b, x, dims)

    def pool(tensor: ir.Tensor) -> ir.Tensor:
        least = -np.inf if tensor.dtype == ir.FLOAT32 else ir.limits(tensor.dtype)[0]
        return from_nhwc(b, b.add(ir.Pool("max", bins.window), bins.spread(tensor, least)))

    return x.moved(b, pool)


class _Bins:
    """The windows of an adaptive pool. Uneven ones are copied side by side, filled to one size."""

    def __init__(self, b: LayerBuilder, x: Value, dims: int) -> None:
        self.b, self.dims = b, dims
        self.counts: list[np.ndarray] = []
        self.picks: list[np.ndarray | None] = []
        kernel, stride = [], []
        for size, outputs in zip(image_size(x.shape, dims), image_size(b.shape, dims), strict=True):
            index = np.arange(outputs)
            starts, ends = index * size // outputs, -(-(index + 1) * size // outputs)
            length = int((ends - starts).max())
            step = int(starts[1]) if outputs > 1 else length
            even = step > 0 and (starts == index * step).all() and (ends == starts + length).all()
            members = starts[:, None] + np.arange(length)
            self.counts.append(ends - starts)
            self.picks.append(None if even else np.where(members < ends[:, None], members, size))
            kernel.append(length)
            stride.append(step if even else length)
        self.window = ir.Window((kernel[0], kernel[1]), (stride[0], stride[1]))

    def spread(self, tensor: ir.Tensor, fill: float) -> ir.Tensor:
        b = self.b
        tensor = to_nhwc(b, tensor, self.dims)
        for axis, picks in enumerate(self.picks, start=1):
            if picks is not None:
                tensor = gathered(b, padded_by_one(b, tensor, axis, fill), axis, picks.ravel())
        return tensor


def _average(
    b: LayerBuilder,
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

    def in_integers(codes: Quantized, qparams: QParams) -> ir.Tensor:
        zero_point = codes.qparams.zero_point
        pool = ir.Pool("sum", window, zero_point, qparams.rescale(codes.qparams.scale * share))
        return from_nhwc(b, b.add(pool, arrange(codes.tensor, zero_point)))

    return integer_or_float(b, x.summable_codes(), in_integers, in_float)
