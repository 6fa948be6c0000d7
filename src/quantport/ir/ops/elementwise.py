"""Operators that evaluate an expression for each element of their broadcast inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantport.ir.expr import Expr
from quantport.ir.graph import Op
from quantport.ir.ops.accumulate import requantize, running_max, sum_type
from quantport.ir.rescale import Rescale
from quantport.ir.tensor import FLOAT32, INT32, Shape, Tensor, Type, require


def _domain(body: Expr, inputs: Sequence[Tensor]) -> Shape:
    """The shape that the inputs broadcast to."""
    require(len({x.rank for x in inputs}) == 1, "the inputs have one rank")
    reads = {(expr.detail, expr.dtype) for expr in body.walk() if expr.kind == "operand"}
    require(reads == set(enumerate(x.dtype for x in inputs)), "the body reads each input")
    return np.broadcast_shapes(*(x.shape for x in inputs))


@dataclass(frozen=True, eq=False)
class Map(Op):
    body: Expr

    def infer(self, *inputs: Tensor) -> Type:
        return Type(_domain(self.body, inputs), self.body.dtype)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.body.evaluate(inputs)


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """Reduces the values of `body` along `axes`, in row-major order. The axes stay, as size 1.

    A sum is of int32, which it must fit, or of float32. `argmax` takes one axis, and gives the
    first largest value's index as an int32.
    """

    kind: Literal["sum", "max", "argmax"]
    axes: tuple[int, ...]
    body: Expr
    rescale: Rescale | None = None

    def infer(self, *inputs: Tensor) -> Type:
        domain = _domain(self.body, inputs)
        present = tuple(axis for axis in range(len(domain)) if axis in self.axes)
        require(self.axes and self.axes == present, "the axes exist, and ascend")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(domain))
        if self.kind == "sum":
            require(self.body.dtype in (INT32, FLOAT32), "a sum is of int32 or float32")
            require(not self.rescale or self.rescale.multiplier.ndim == 0, "it has one multiplier")
            return sum_type(shape, self.body.dtype, self.rescale)
        require(self.rescale is None, "only a sum is rescaled")
        require(self.kind == "max" or len(self.axes) == 1, "argmax takes one axis")
        return Type(shape, self.body.dtype if self.kind == "max" else INT32)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        values = self.body.evaluate(inputs)
        if self.kind == "argmax":
            return values.argmax(self.axes[0], keepdims=True).astype(INT32)
        front = np.moveaxis(values, self.axes, range(len(self.axes)))
        rows = front.reshape(-1, *front.shape[len(self.axes) :])
        if self.kind == "max":
            result = running_max(rows)
        elif rows.dtype == FLOAT32:
            result = np.asarray(sum(rows))
        else:
            sums = rows.cumsum(axis=0, dtype=np.int64)
            require(np.abs(sums).max() < 2**31, "the sum fits 32 bits")
            result = requantize(sums[-1], self.rescale)
        return np.expand_dims(result, self.axes)
