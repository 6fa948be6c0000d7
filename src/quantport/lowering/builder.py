"""What a lowering rule writes the IR with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import fx

from quantport import ir
from quantport.errors import QuantportError
from quantport.pytorch.capture import layer_name

Body = Callable[..., ir.Expr]  # takes an element of each input


@dataclass(frozen=True)
class Builder:
    """Adds nodes to `graph` on behalf of one PyTorch call."""

    graph: ir.Graph
    node: fx.Node

    @property
    def shape(self) -> ir.Shape:
        """Of the call's first result."""
        result = self.node.meta["val"]
        return tuple((result[0] if isinstance(result, tuple | list) else result).shape)

    def refusal(self, cause: str, way_out: str) -> QuantportError:
        return QuantportError(
            f"layer {layer_name(self.node)!r} ({self.node.target}): {cause}. {way_out}."
        )

    def call(self, *arguments: Any) -> Any:
        """Runs the PyTorch operator itself, on other arguments in its schema's order."""
        target: Any = self.node.target
        names = (item.name for item in target._schema.arguments)
        return target(**dict(zip(names, arguments, strict=True)))

    def add(self, op: ir.Op, *inputs: ir.Tensor) -> ir.Tensor:
        """The operator's result; of constants, a constant."""
        data = [x.data for x in inputs if x.data is not None]
        if len(data) == len(inputs):
            return ir.Tensor.constant(op.results(data)[0])
        try:
            return self.graph.add(op, *inputs, layer=layer_name(self.node)).output
        except ir.InvalidGraph as error:
            cause = f"it is outside the limits of the integer kernels ({error})"
            raise self.refusal(cause, "Split it into smaller layers") from error

    def reshape(self, x: ir.Tensor, shape: Sequence[int]) -> ir.Tensor:
        return x if x.shape == tuple(shape) else self.add(ir.Reshape(tuple(shape)), x)

    def transpose(self, x: ir.Tensor, order: Sequence[int]) -> ir.Tensor:
        return self.add(ir.Transpose(tuple(order)), x)

    def concat(self, parts: Sequence[ir.Tensor], axis: int) -> ir.Tensor:
        return parts[0] if len(parts) == 1 else self.add(ir.Concat(axis % parts[0].rank), *parts)

    def map(self, body: Body, *inputs: ir.Tensor) -> ir.Tensor:
        """`body` of each element of the inputs, which broadcast as in PyTorch."""
        aligned, whole = self._aligned(inputs), _trace(body, inputs)
        read = sorted({expr.detail for expr in whole.walk() if expr.kind == "operand"})
        if all(x.data is not None for x in aligned):
            return ir.Tensor.constant(
                whole.evaluate([x.data for x in aligned if x.data is not None])
            )
        operands = Operands()
        elements = [operands.read(x) if i in read else whole for i, x in enumerate(aligned)]
        return self.add(ir.Map(whole.substitute(elements)), *operands.tensors)

    def reduce(
        self,
        kind: Literal["sum", "max", "argmax"],
        axes: Sequence[int],
        body: Body,
        *inputs: ir.Tensor,
        rescale: ir.Rescale | None = None,
    ) -> ir.Tensor:
        aligned = self._aligned(inputs, least_rank=1)
        ascending = tuple(sorted(axis % aligned[0].rank for axis in axes))
        return self.add(ir.Reduce(kind, ascending, _trace(body, inputs), rescale), *aligned)

    def _aligned(self, inputs: Sequence[ir.Tensor], least_rank: int = 0) -> list[ir.Tensor]:
        rank = max(least_rank, *(x.rank for x in inputs))
        return [self.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in inputs]


class Operands:
    """Collects the inputs of a `Map` whose expression is put together piece by piece."""

    def __init__(self) -> None:
        self.tensors: list[ir.Tensor] = []

    def read(self, x: ir.Tensor) -> ir.Expr:
        if x.data is not None and x.size == 1:
            return ir.literal(x.data.item(), x.dtype)
        if x not in self.tensors:
            self.tensors.append(x)
        return ir.operand(self.tensors.index(x), x.dtype)

    def constant(self, data: np.ndarray, dtype: np.dtype) -> ir.Expr:
        return self.read(ir.Tensor.constant(np.asarray(data).astype(dtype)))

    def map(self, b: Builder, body: ir.Expr) -> ir.Tensor:
        if not self.tensors:
            return ir.Tensor.constant(body.evaluate([]))
        return b.map(lambda *elements: body.substitute(elements), *self.tensors)


def _trace(body: Body, inputs: Sequence[ir.Tensor]) -> ir.Expr:
    return body(*(ir.operand(index, x.dtype) for index, x in enumerate(inputs)))
