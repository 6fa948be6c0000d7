"""Builds IR. Lowering, the passes and the TOSA rules all add their nodes through `Builder`."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from quantport.ir.expr import Expr, literal, operand
from quantport.ir.graph import Graph, Op
from quantport.ir.ops.elementwise import Map, Reduce
from quantport.ir.ops.movement import Concat, Reshape, Transpose
from quantport.ir.rescale import Rescale
from quantport.ir.tensor import Tensor

Body = Callable[..., Expr]  # takes an element of each input


class Builder:
    """Adds nodes to `graph` on behalf of the user's layer named `layer`."""

    def __init__(self, graph: Graph, layer: str = "") -> None:
        self.graph, self.layer = graph, layer

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        """The operator's result. If every input is a constant, so is the result."""
        data = [x.data for x in inputs if x.data is not None]
        if len(data) == len(inputs):
            return Tensor.constant(op.results(data)[0])
        return self.emit(op, *inputs)

    def emit(self, op: Op, *inputs: Tensor) -> Tensor:
        """Appends a node, or raises `InvalidGraph`.

        Every node passes through here, so a subclass can rewrite it or word the error.
        """
        return self.graph.add(op, *inputs, layer=self.layer).output

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.add(Reshape(tuple(shape)), x)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.add(Transpose(tuple(order)), x)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.add(Concat(axis % parts[0].rank), *parts)

    def map(self, body: Body, *inputs: Tensor) -> Tensor:
        """`body` of each element of the inputs, which broadcast as in NumPy.

        The node leaves out the inputs that `body` ignores, and has scalar constants as literals.
        """
        aligned, whole = self._aligned(inputs), _trace(body, inputs)
        data = [x.data for x in aligned if x.data is not None]
        if len(data) == len(aligned):
            return Tensor.constant(whole.evaluate(data))
        read = {expr.detail for expr in whole.walk() if expr.kind == "operand"}
        operands = Operands()
        elements = [operands.read(x) if i in read else whole for i, x in enumerate(aligned)]
        return self.add(Map(whole.substitute(elements)), *operands.tensors)

    def reduce(
        self,
        kind: Literal["sum", "max", "argmax"],
        axes: Sequence[int],
        body: Body,
        *inputs: Tensor,
        rescale: Rescale | None = None,
    ) -> Tensor:
        aligned = self._aligned(inputs, least_rank=1)
        ascending = tuple(sorted(axis % aligned[0].rank for axis in axes))
        return self.add(Reduce(kind, ascending, _trace(body, inputs), rescale), *aligned)

    def _aligned(self, inputs: Sequence[Tensor], least_rank: int = 0) -> list[Tensor]:
        rank = max([least_rank, *(x.rank for x in inputs)])
        return [self.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in inputs]


class Operands:
    """Collects the inputs of a `Map` whose expression is put together piece by piece."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def read(self, x: Tensor) -> Expr:
        if x.data is not None and x.size == 1:
            return literal(x.data.item(), x.dtype)
        if x not in self.tensors:
            self.tensors.append(x)
        return operand(self.tensors.index(x), x.dtype)

    def constant(self, data: np.ndarray, dtype: np.dtype) -> Expr:
        return self.read(Tensor.constant(np.asarray(data).astype(dtype)))

    def map(self, b: Builder, body: Expr) -> Tensor:
        return b.map(lambda *elements: body.substitute(elements), *self.tensors)


def _trace(body: Body, inputs: Sequence[Tensor]) -> Expr:
    return body(*(operand(index, x.dtype) for index, x in enumerate(inputs)))
