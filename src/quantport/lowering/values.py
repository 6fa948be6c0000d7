"""What a PyTorch tensor is while it is being lowered.

A quantized graph names a result's grid only afterwards, in the `quantize` that follows. So a
rule returns a `Value`, which writes its IR once it is asked for codes on some grid, or for floats.
That is how an activation function or a reshape between a layer and its `quantize` costs nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid


class Value(ABC):
    shape: ir.Shape

    @abstractmethod
    def quantize(self, grid: Grid) -> ir.Tensor:
        """The value rounded onto `grid`."""

    @abstractmethod
    def floats(self) -> ir.Tensor: ...

    def exact(self) -> "Quantized | None":
        """The value as codes, if it already lies on a grid."""
        return None

    def computed_floats(self) -> ir.Tensor | None:
        """Its floats, if the graph computes them anyway."""
        return None


@dataclass(eq=False)
class Quantized(Value):
    """Codes that the graph holds. A tensor of integers is one too, with a scale of 1."""

    b: Builder
    tensor: ir.Tensor
    grid: Grid

    def __post_init__(self) -> None:
        self.shape = self.tensor.shape

    def exact(self) -> "Quantized":
        return self

    def quantize(self, grid: Grid) -> ir.Tensor:
        own = self.grid
        if grid.widened != own.widened:
            rescale = grid.rescale(own.scale)
            return self.b.map(lambda x: x.rescale(rescale, own.zero_point), self.tensor)
        if grid.low <= own.low and own.high <= grid.high:
            return self.tensor
        return self.b.map(lambda x: x.maximum(grid.low).minimum(grid.high), self.tensor)

    def floats(self) -> ir.Tensor:
        return self.b.map(self.grid.to_float, self.tensor)

    def for_kernels(self) -> "Quantized":
        """The IR's sums take no zero point with int16, so such codes move to a symmetric grid."""
        if self.grid.dtype == ir.INT8 or not self.grid.zero_point:
            return self
        grid = Grid.spanning(-32767, 32767, self.grid.scale * self.grid.reach / 32767)
        return Quantized(self.b, self.quantize(grid), grid)


@dataclass(eq=False)
class Floats(Value):
    b: Builder
    tensor: ir.Tensor

    def __post_init__(self) -> None:
        self.shape = self.tensor.shape

    def quantize(self, grid: Grid) -> ir.Tensor:
        return self.b.map(grid.from_float, self.tensor)

    def floats(self) -> ir.Tensor:
        return self.tensor

    computed_floats = floats


class Deferred(Value):
    """A result with one recipe for codes and another for floats."""

    def __init__(
        self,
        shape: ir.Shape,
        on_grid: Callable[[Grid], ir.Tensor],
        in_float: Callable[[], ir.Tensor],
    ) -> None:
        self.shape, self._on_grid, self._in_float = shape, on_grid, in_float
        # No functools.cache: recipes call each other, and its frames would fill the C stack.
        self._written: dict[Grid | None, ir.Tensor] = {}

    def quantize(self, grid: Grid) -> ir.Tensor:
        if grid not in self._written:
            self._written[grid] = self._on_grid(grid)
        return self._written[grid]

    def floats(self) -> ir.Tensor:
        if None not in self._written:
            self._written[None] = self._in_float()
        return self._written[None]

    def computed_floats(self) -> ir.Tensor | None:
        return self._written.get(None)


class Encoding(NamedTuple):
    """A quantized constant is `steps * scale`, two tensors of its shape."""

    steps: torch.Tensor
    scale: torch.Tensor


@dataclass(eq=False)
class Constant(Value):
    b: Builder
    data: torch.Tensor
    encoding: Encoding | None = None

    def __post_init__(self) -> None:
        self.shape = tuple(self.data.shape)

    @property
    def array(self) -> np.ndarray:
        return self.data.double().numpy()

    def quantize(self, grid: Grid) -> ir.Tensor:
        return ir.Tensor.constant(grid.encode(self.array))

    def floats(self) -> ir.Tensor:
        return ir.Tensor.constant(self.array.astype(np.float32))

    def blocks(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A matrix as int8 (rows, blocks, size), and float32 scales (rows, blocks, 1)."""
        if self.encoding is None or len(self.shape) != 2:
            return None
        steps, scale = (part.numpy() for part in self.encoding)
        if steps.min() < -128 or steps.max() > 127:
            return None
        changes = np.flatnonzero(np.diff(scale).any(axis=0)) + 1
        shape = (len(steps), -1, np.gcd.reduce([*changes, self.shape[1]]))
        return steps.reshape(shape).astype(np.int8), scale.reshape(shape)[..., :1].astype(
            np.float32
        )

    def exact(self) -> Quantized | None:
        if self.encoding is None:
            return None
        steps, scale = (part.numpy() for part in self.encoding)
        low, high = min(int(steps.min()), 0), max(int(steps.max()), 0)
        if np.ptp(scale) or (high - low > 255 and not -(2**15) <= low <= high < 2**15):
            return None
        zero_point = 0 if high - low > 255 else max(0, -128 - low)
        grid = Grid.spanning(low + zero_point, high + zero_point, float(scale.flat[0]), zero_point)
        codes = np.asarray(steps + grid.zero_point).astype(grid.dtype)
        return Quantized(self.b, ir.Tensor.constant(codes), grid)


def as_value(b: Builder, x: Value | float) -> Value:
    return x if isinstance(x, Value) else Constant(b, torch.tensor(x))


def small_integers(x: Value) -> Quantized | None:
    """`x` as the int8 or int16 codes that integer kernels take, if it is such."""
    codes = x.exact()
    return codes if codes and codes.grid.dtype != ir.INT32 else None


def moved(
    b: Builder, x: Value, move: Callable[[ir.Tensor], ir.Tensor], shape: ir.Shape | None = None
) -> Value:
    """`move` only selects elements, so it may run before quantizing or after.

    `shape` is that of its result, where that is not the call's.
    """
    if codes := x.exact():
        return Quantized(b, move(codes.tensor), codes.grid)
    shape = b.shape if shape is None else shape
    return Deferred(shape, lambda grid: move(x.quantize(grid)), lambda: move(x.floats()))


def clamped(b: Builder, x: Value, low: float, high: float) -> Value:
    return Deferred(
        x.shape,
        lambda grid: x.quantize(grid.clamped(low, high)),
        lambda: b.map(lambda real: clamp_float(real, low, high), x.floats()),
    )


def clamp_float(real: ir.Expr, low: float, high: float) -> ir.Expr:
    real = real.maximum(low) if low > -np.inf else real
    return real.minimum(high) if high < np.inf else real
