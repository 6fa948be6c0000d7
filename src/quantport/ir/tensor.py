"""Tensors and their types."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

INT8, UINT8, INT16, INT32, FLOAT32 = map(np.dtype, ("int8", "uint8", "int16", "int32", "float32"))
DTYPES = (INT8, UINT8, INT16, INT32, FLOAT32)

Shape = tuple[int, ...]


class InvalidGraph(Exception):
    """The IR breaks one of its own rules: a fault in quantport, not in the model."""


def require(holds: object, rule: str, *details: object) -> None:
    """`details` fill the rule's braces only on failure, since NumPy is slow to print a type."""
    if not holds:
        raise InvalidGraph(rule.format(*details))


@cache
def limits(dtype: np.dtype) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dense row-major array that is written once. A constant has its `data`."""

    shape: Shape
    dtype: np.dtype
    data: np.ndarray | None = None

    @classmethod
    def constant(cls, data: np.ndarray) -> "Tensor":
        return cls(data.shape, data.dtype, data)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize
