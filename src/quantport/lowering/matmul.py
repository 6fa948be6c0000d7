"""Matrix products. One with a constant matrix is a linear layer."""

import math

import numpy as np

from quantport import ir
from quantport.lowering.arithmetic import add, multiply
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.convolution import linear
from quantport.lowering.indexing import broadcast
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Constant, Deferred, Floats, Quantized, Value


def matmul(b: LayerBuilder, x: Value, y: Value) -> Value:
    """As `np.matmul`: the leading axes broadcast, and either side may be a vector."""
    if weight := _as_weight(y):
        return linear(b, x, weight)

    def product(op: ir.MatMul, lefts: list[ir.Tensor], rights: list[ir.Tensor]) -> ir.Tensor:
        """The sum of each left times each right."""
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        rows, inner = (1, *x.shape)[-2:]
        columns = y.shape[-1] if len(y.shape) > 1 else 1
        lefts = [_batched(b, part, batch, rows, inner) for part in lefts]
        rights = [_batched(b, part, batch, inner, columns) for part in rights]
        left = b.concat([part for part in lefts for _ in rights], 2)
        return b.result(b.add(op, left, b.concat(rights * len(lefts), 1)))

    def in_float() -> ir.Tensor:
        return product(ir.MatMul(), [x.floats()], [y.floats()])

    p, q = x.small_codes(), y.small_codes()
    if p is None or q is None:
        return Floats(b, in_float())

    def in_integers(qparams: QParams) -> ir.Tensor:
        wide = ir.INT16 in (p.qparams.dtype, q.qparams.dtype)
        rescale = qparams.rescale(p.qparams.scale * q.qparams.scale, wide=wide)
        if wide:
            return product(ir.MatMul((0, 0), rescale), _int16_terms(b, p), _int16_terms(b, q))
        op = ir.MatMul((p.qparams.zero_point, q.qparams.zero_point), rescale)
        return product(op, [p.tensor], [q.tensor])

    return Deferred(b.shape, in_integers, in_float)


def gemm(b: LayerBuilder, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    """`beta * bias + alpha * (x @ y)`."""
    is_row = isinstance(bias, Constant) and math.prod(bias.shape[:-1]) == 1
    if is_row and alpha == beta == 1 and (weight := _as_weight(y)):
        return linear(b, x, weight, bias)
    product = matmul(b, x, y)
    return add(b, multiply(b, bias, beta), product, alpha) if beta else multiply(b, product, alpha)


def _as_weight(y: Value) -> Constant | None:
    return y.transposed() if isinstance(y, Constant) and len(y.shape) == 2 else None


def _int16_terms(b: LayerBuilder, x: Quantized) -> list[ir.Tensor]:
    """Tensors that add up to `x` less its zero point, which takes two for an int16."""
    steps = x.qparams.steps
    if x.qparams.dtype == ir.INT8:
        return [b.map(lambda code: steps(code).cast(ir.INT16), x.tensor)]
    if not x.qparams.zero_point:
        return [x.tensor]
    return [
        b.map(lambda code: (steps(code) >> 1).cast(ir.INT16), x.tensor),
        b.map(lambda code: steps(code).round_shift(1).minimum(32767).cast(ir.INT16), x.tensor),
    ]


def _batched(b: LayerBuilder, x: ir.Tensor, batch: ir.Shape, *matrix: int) -> ir.Tensor:
    x = b.reshape(x, (*x.shape[:-2], *matrix))
    return b.reshape(broadcast(b, x, (*batch, *matrix)), (math.prod(batch), *matrix))
