"""Operators that move elements of any type without changing them."""

import math
from dataclasses import dataclass

import numpy as np

from quantport.ir.graph import Op
from quantport.ir.tensor import INT32, Shape, Tensor, Type, require


@dataclass(frozen=True)
class Reshape(Op):
    """The same bytes under another shape."""

    shape: Shape

    def infer(self, x: Tensor) -> Type:
        require(math.prod(self.shape) == x.size, "a reshape keeps the size")
        return Type(self.shape, x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, x: Tensor) -> Type:
        require(sorted(self.order) == list(range(x.rank)), "the order names each axis once")
        return Type(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Pad(Op):
    """Adds `value` before and after each axis."""

    padding: tuple[tuple[int, int], ...]
    value: float

    def infer(self, x: Tensor) -> Type:
        require(len(self.padding) == x.rank and min(map(min, self.padding)) >= 0, "bad padding")
        return Type(tuple(n + sum(p) for n, p in zip(x.shape, self.padding, strict=True)), x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, self.padding, constant_values=self.value)


@dataclass(frozen=True)
class Slice(Op):
    """Keeps an ascending range of each axis."""

    ranges: tuple[range, ...]

    def infer(self, x: Tensor) -> Type:
        require(len(self.ranges) == x.rank, "each axis has a range")
        for kept, size in zip(self.ranges, x.shape, strict=True):
            require(kept and kept.step > 0 and kept[0] >= 0 and kept[-1] < size, "bad {}", kept)
        return Type(tuple(map(len, self.ranges)), x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[tuple(slice(kept.start, kept.stop, kept.step) for kept in self.ranges)]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *inputs: Tensor) -> Type:
        require(all(0 <= self.axis < x.rank for x in inputs), "the axis exists")
        rests = {(x.shape[: self.axis], x.shape[self.axis + 1 :], x.dtype) for x in inputs}
        require(len(rests) == 1, "the inputs differ only along the axis")
        before, after, dtype = rests.pop()
        return Type((*before, sum(x.shape[self.axis] for x in inputs), *after), dtype)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Gather(Op):
    """Picks along `axis` by a vector of indices; one out of range picks the nearer end."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Type:
        require(0 <= self.axis < x.rank, "the axis exists")
        require(indices.rank == 1 and indices.dtype == INT32, "the indices are an int32 vector")
        return Type((*x.shape[: self.axis], indices.size, *x.shape[self.axis + 1 :]), x.dtype)

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return x.take(indices, self.axis, mode="clip")
