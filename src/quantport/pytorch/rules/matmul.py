"""Matrix products. One with a constant matrix is a linear layer."""

import math

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import (
    Constant,
    Deferred,
    Encoding,
    Floats,
    Quantized,
    Value,
    small_integers,
)
from quantport.pytorch.rules.arithmetic import add, multiply
from quantport.pytorch.rules.convolution import linear
from quantport.pytorch.rules.indexing import broadcast

aten = torch.ops.aten


@rule(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    if weight := _as_weight(y):
        return linear(b, x, weight, None)

    def product(op: ir.MatMul, lefts: list[ir.Tensor], rights: list[ir.Tensor]) -> ir.Tensor:
        """The sum of each left times each right."""
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        rows, inner = (1, *x.shape)[-2:]
        columns = y.shape[-1] if len(y.shape) > 1 else 1
        lefts = [_batched(b, part, batch, rows, inner) for part in lefts]
        rights = [_batched(b, part, batch, inner, columns) for part in rights]
        left = b.concat([part for part in lefts for _ in rights], 2)
        return b.reshape(b.add(op, left, b.concat(rights * len(lefts), 1)), b.shape)

    def in_float() -> ir.Tensor:
        return product(ir.MatMul(), [x.floats()], [y.floats()])

    p, q = small_integers(x), small_integers(y)
    if p is None or q is None:
        return Floats(b, in_float())

    def on_grid(grid: Grid) -> ir.Tensor:
        wide = ir.INT16 in (p.grid.dtype, q.grid.dtype)
        rescale = grid.rescale(p.grid.scale * q.grid.scale, wide=wide)
        if wide:
            return product(ir.MatMul((0, 0), rescale), _int16_terms(b, p), _int16_terms(b, q))
        op = ir.MatMul((p.grid.zero_point, q.grid.zero_point), rescale)
        return product(op, [p.tensor], [q.tensor])

    return Deferred(b.shape, on_grid, in_float)


@rule(aten.addmm.default, aten.baddbmm.default)
def add_matmul(b: Builder, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    is_row = isinstance(bias, Constant) and math.prod(bias.shape[:-1]) == 1
    if is_row and alpha == beta == 1 and (weight := _as_weight(y)):
        return linear(b, x, weight, bias)
    product = matmul(b, x, y)
    return add(b, multiply(b, bias, beta), product, alpha) if beta else multiply(b, product, alpha)


def _as_weight(y: Value) -> Constant | None:
    if not isinstance(y, Constant) or len(y.shape) != 2:
        return None
    return Constant(y.b, y.data.T, y.encoding and Encoding(*(part.T for part in y.encoding)))


def _int16_terms(b: Builder, x: Quantized) -> list[ir.Tensor]:
    """Tensors that add up to `x` less its zero point, which for an int16 takes two."""
    steps = x.grid.steps
    if x.grid.dtype == ir.INT8:
        return [b.map(lambda code: steps(code).cast(ir.INT16), x.tensor)]
    if not x.grid.zero_point:
        return [x.tensor]
    return [
        b.map(lambda code: (steps(code) >> 1).cast(ir.INT16), x.tensor),
        b.map(lambda code: steps(code).round_shift(1).minimum(32767).cast(ir.INT16), x.tensor),
    ]


def _batched(b: Builder, x: ir.Tensor, batch: ir.Shape, *matrix: int) -> ir.Tensor:
    x = b.reshape(x, (*x.shape[:-2], *matrix))
    return b.reshape(broadcast(b, x, (*batch, *matrix)), (math.prod(batch), *matrix))
