"""Pooling and resizing: each result comes from a few neighbours in its own channel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import LayerBuilder, image_size
from quantport.lowering.indexing import gathered, padded_by_one
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Floats, Quantized, Value, integer_or_float

Taps = list[tuple[np.ndarray, np.ndarray]]  # for each neighbour: where it is, and its weight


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
    return x.moved(b, lambda tensor: b.from_nhwc(b.add(pool, b.to_nhwc(tensor, dims))))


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
    return _average(b, x, window, divisors, lambda tensor, _: b.to_nhwc(tensor, dims))


def adaptive_average_pool(b: LayerBuilder, x: Value, sizes: Sequence[int]) -> Value:
    bins = _Bins(b, x, len(sizes))
    return _average(b, x, bins.window, np.outer(*bins.counts), bins.spread)


def adaptive_max_pool(b: LayerBuilder, x: Value, sizes: Sequence[int]) -> Value:
    bins = _Bins(b, x, len(sizes))

    def pool(tensor: ir.Tensor) -> ir.Tensor:
        least = -np.inf if tensor.dtype == ir.FLOAT32 else ir.limits(tensor.dtype)[0]
        return b.from_nhwc(b.add(ir.Pool("max", bins.window), bins.spread(tensor, least)))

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
        tensor = b.to_nhwc(tensor, self.dims)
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
        return b.from_nhwc(b.map(lambda total, factor: total * factor, sums, shares))

    def in_integers(codes: Quantized, qparams: QParams) -> ir.Tensor:
        zero_point = codes.qparams.zero_point
        pool = ir.Pool("sum", window, zero_point, qparams.rescale(codes.qparams.scale * share))
        return b.from_nhwc(b.add(pool, arrange(codes.tensor, zero_point)))

    return integer_or_float(b, x.summable_codes(), in_integers, in_float)


def resize(b: LayerBuilder, x: Value, matrices: Mapping[int, np.ndarray]) -> Value:
    """Along each axis in turn. Its matrix has the weight of every input (row) in every output."""
    axes = {axis: _taps(matrix, len(x.shape) - 1 - axis) for axis, matrix in matrices.items()}
    codes = x.small_codes()
    if codes is None:
        reals = x.floats()
        for axis, taps in axes.items():
            operands = ir.Operands()
            first, *rest = (
                operands.read(gathered(b, reals, axis, picks))
                * operands.constant(weights, ir.FLOAT32)
                for picks, weights in taps
            )
            reals = operands.map(b, sum(rest, first))
        return Floats(b, reals)

    def along(source: Quantized, axis: int) -> Affine:
        terms = [
            Term(Quantized(b, gathered(b, source.tensor, axis, picks), source.qparams), weights)
            for picks, weights in axes[axis]
        ]
        return Affine(b, terms)

    *earlier, last = axes
    for axis in earlier:  # 16 bits between the axes, so that rounding twice costs nothing
        gain = np.abs([weights for _, weights in axes[axis]]).sum(axis=0).max()
        largest = codes.qparams.scale * codes.qparams.reach * gain
        codes = along(codes, axis).rounded(b, QParams.int16(largest))
    return along(codes, last)


def _taps(matrix: np.ndarray, later_axes: int) -> Taps:
    count = np.count_nonzero(matrix, axis=0).max()
    picks = np.argsort(matrix == 0, axis=0, kind="stable")[:count]
    weights = np.take_along_axis(matrix, picks, axis=0).reshape(*picks.shape, *[1] * later_axes)
    return list(zip(picks, weights, strict=True))
