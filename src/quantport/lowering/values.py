"""What a model's tensor is while it is being lowered.

A quantized graph names a result's scale only afterwards, in the `quantize` that follows. So an
operator returns a `Value`, which writes its IR once it is asked for codes or for floats. That is
how an activation function or a reshape between a layer and its `quantize` costs nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.qparams import QParams


class Value(ABC):
    shape: ir.Shape

    @abstractmethod
    def quantize(self, qparams: QParams) -> ir.Tensor:
        """The value as codes with these parameters."""

    @abstractmethod
    def floats(self) -> ir.Tensor: ...

    def exact(self) -> "Quantized | None":
        """The value as codes, if it is already quantized."""
        return None

    def computed_floats(self) -> ir.Tensor | None:
        """The value as floats, if the graph computes them anyway."""
        return None


@dataclass(eq=False)
class Quantized(Value):
    """Codes that the graph holds. A tensor of integers is one too, with a scale of 1."""

    b: LayerBuilder
    tensor: ir.Tensor
    qparams: QParams

    def __post_init__(self) -> None:
        self.shape = self.tensor.shape

    grid = property(lambda self: self.qparams)  # TEMPORARY

    def exact(self) -> "Quantized":
        return self

    def quantize(self, qparams: QParams) -> ir.Tensor:
        own = self.qparams
        if qparams.widened != own.widened:
            rescale = qparams.rescale(own.scale)
            return self.b.map(lambda x: x.rescale(rescale, own.zero_point), self.tensor)
        if qparams.low <= own.low and own.high <= qparams.high:
            return self.tensor
        return self.b.map(lambda x: x.maximum(qparams.low).minimum(qparams.high), self.tensor)

    def floats(self) -> ir.Tensor:
        return self.b.map(self.qparams.to_float, self.tensor)

    def for_kernels(self) -> "Quantized":
        """The IR's sums take no zero point with int16, so such codes become symmetric."""
        if self.qparams.dtype == ir.INT8 or not self.qparams.zero_point:
            return self
        return rounded(self.b, self, QParams.int16(self.qparams.scale * self.qparams.reach))


@dataclass(eq=False)
class Floats(Value):
    b: LayerBuilder
    tensor: ir.Tensor

    def __post_init__(self) -> None:
        self.shape = self.tensor.shape

    def quantize(self, qparams: QParams) -> ir.Tensor:
        return self.b.map(qparams.from_float, self.tensor)

    def floats(self) -> ir.Tensor:
        return self.tensor

    computed_floats = floats


class Deferred(Value):
    """A result with one recipe for codes and another for floats."""

    def __init__(
        self,
        shape: ir.Shape,
        in_integers: Callable[[QParams], ir.Tensor],
        in_float: Callable[[], ir.Tensor],
    ) -> None:
        self.shape, self._in_integers, self._in_float = shape, in_integers, in_float
        # No functools.cache: recipes call each other, and its frames would fill the C stack.
        self._written: dict[QParams | None, ir.Tensor] = {}

    def quantize(self, qparams: QParams) -> ir.Tensor:
        if qparams not in self._written:
            self._written[qparams] = self._in_integers(qparams)
        return self._written[qparams]

    def floats(self) -> ir.Tensor:
        if None not in self._written:
            self._written[None] = self._in_float()
        return self._written[None]

    def computed_floats(self) -> ir.Tensor | None:
        return self._written.get(None)


class QuantizedArray(NamedTuple):
    """A constant as `steps * scale`. Both have its shape, and `steps` is codes less zero points."""

    steps: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(
        cls, codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0
    ) -> "QuantizedArray":
        """A parameter is a number, a vector along `axis`, or a matrix of (rows, groups)."""
        codes = np.asarray(codes, np.int32)

        def spread(parameter: np.ndarray) -> np.ndarray:
            if parameter.ndim == 2:
                return parameter.repeat(codes.shape[-1] // parameter.shape[1], axis=1)
            shape = [1] * codes.ndim
            if parameter.size > 1:
                shape[axis] = -1
            return np.broadcast_to(parameter.reshape(shape), codes.shape)

        steps = np.asarray(codes - spread(np.asarray(zero_point, np.int32)))
        return cls(steps, spread(np.asarray(scale, np.float64)))


@dataclass(eq=False)
class Constant(Value):
    b: LayerBuilder
    data: np.ndarray
    quantized: QuantizedArray | None = None  # the integers that `data` was dequantized from

    def __post_init__(self) -> None:
        self.shape = self.data.shape

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self.data, np.float64)

    def quantize(self, qparams: QParams) -> ir.Tensor:
        return ir.Tensor.constant(qparams.encode(self.array))

    def floats(self) -> ir.Tensor:
        return ir.Tensor.constant(self.array.astype(np.float32))

    def transposed(self) -> "Constant":
        quantized = self.quantized and QuantizedArray(*(part.T for part in self.quantized))
        return Constant(self.b, self.data.T, quantized)

    def blocks(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A matrix as int8 (rows, blocks, size), and float32 scales (rows, blocks, 1)."""
        if self.quantized is None or len(self.shape) != 2:
            return None
        steps, scale = self.quantized
        if steps.min() < -128 or steps.max() > 127:
            return None
        changes = np.flatnonzero(np.diff(scale).any(axis=0)) + 1
        shape = (len(steps), -1, np.gcd.reduce([*changes, self.shape[1]]))
        scales = scale.reshape(shape)[..., :1]
        return steps.reshape(shape).astype(np.int8), scales.astype(np.float32)

    def exact(self) -> Quantized | None:
        if self.quantized is None:
            return None
        steps, scale = self.quantized
        low, high = min(int(steps.min()), 0), max(int(steps.max()), 0)
        if np.ptp(scale) or (high - low > 255 and not -(2**15) <= low <= high < 2**15):
            return None
        zero_point = 0 if high - low > 255 else max(0, -128 - low)
        qparams = QParams.spanning(low + zero_point, high + zero_point, scale.item(0), zero_point)
        codes = np.asarray(steps + qparams.zero_point).astype(qparams.dtype)
        return Quantized(self.b, ir.Tensor.constant(codes), qparams)


def as_value(b: LayerBuilder, x: Value | float) -> Value:
    """A Python float counts as a float32."""
    if isinstance(x, Value):
        return x
    with np.errstate(over="ignore"):
        return Constant(b, np.array(x, np.float32 if isinstance(x, float) else None))


def rounded(b: LayerBuilder, x: Value, qparams: QParams) -> Quantized:
    return Quantized(b, x.quantize(qparams), qparams)


def small_integers(x: Value) -> Quantized | None:
    """`x` as the int8 or int16 codes that integer kernels take, if it is quantized so."""
    codes = x.exact()
    return codes if codes and codes.qparams.dtype != ir.INT32 else None


def kernel_codes(x: Value) -> Quantized | None:
    """As `small_integers`, for the IR's sums."""
    codes = small_integers(x)
    return codes and codes.for_kernels()


def integer_or_float(
    b: LayerBuilder,
    codes: Quantized | None,
    in_integers: Callable[[Quantized, QParams], ir.Tensor],
    in_float: Callable[[], ir.Tensor],
) -> Value:
    """The result of an operator that computes in integers only if its input has `codes`."""
    if codes is None:
        return Floats(b, in_float())
    return Deferred(b.shape, partial(in_integers, codes), in_float)


def moved(
    b: LayerBuilder, x: Value, move: Callable[[ir.Tensor], ir.Tensor], shape: ir.Shape | None = None
) -> Value:
    """`move` only selects elements, so it may run before quantizing or after.

    `shape` is the shape of what `move` returns, if that differs from the layer's result.
    """
    if codes := x.exact():
        return Quantized(b, move(codes.tensor), codes.qparams)
    shape = b.shape if shape is None else shape
    return Deferred(shape, lambda qparams: move(x.quantize(qparams)), lambda: move(x.floats()))


def reshaped(b: LayerBuilder, x: Value, shape: ir.Shape) -> Value:
    return moved(b, x, lambda tensor: b.reshape(tensor, shape), shape)


def combined(b: LayerBuilder, combine: Callable[..., ir.Tensor], *inputs: Value) -> Deferred:
    """`combine` only selects among elements of the inputs, so each is quantized as the result."""
    return Deferred(
        b.shape,
        lambda qparams: combine(*[x.quantize(qparams) for x in inputs]),
        lambda: combine(*[x.floats() for x in inputs]),
    )
