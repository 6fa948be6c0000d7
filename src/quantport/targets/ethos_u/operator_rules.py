"""Rewrites the operators that an NPU lacks into ones that it has, or refuses them."""

import numpy as np

from quantport import ir
from quantport.targets.tosa.operator_rules import OPERATOR_RULES, QUANTIZE, argmax_by_maximum
from quantport.targets.tosa.rewriter import OperatorRules, Rewriter, result_shape

LARGEST_ONE_HOT = 4096  # rows; picking one by convolution reads them all
USE_U85 = "Compile for an Ethos-U85"


def refuse_floats(r: Rewriter, op: ir.Op, *inputs: ir.Tensor) -> None:
    types = [x.dtype for x in (*inputs, *op.result_types(inputs))]
    types += [expr.dtype for expr in op.body.walk()] if isinstance(op, ir.Map) else []
    if ir.FLOAT32 in types:
        raise r.refusal("it computes in float, which no Ethos-U does", QUANTIZE)


def fixed_gather(r: Rewriter, op: ir.Gather, x: ir.Tensor, indices: ir.Tensor) -> ir.Tensor | None:
    """Known indices are copies: of runs with one step, or of the whole tensor side by side."""
    if indices.data is None:
        return None
    picks = indices.data.clip(0, x.shape[op.axis] - 1)
    repeats = int(np.gcd.reduce(np.flatnonzero(np.diff(picks, prepend=-1, append=-1))))
    if repeats > 1:  # as in upsampling
        once = r.around(r.add(op, x, ir.Tensor.constant(picks[::repeats])), op.axis)
        return r.reshape(r.concat([once] * repeats, 2), result_shape(op, x, indices))
    runs = np.split(picks, np.flatnonzero(np.diff(picks) != 1) + 1)
    parts = [r.slice(x, op.axis, range(int(run[0]), int(run[-1]) + 1)) for run in runs]
    return r.concat(parts, op.axis)


def one_hot_gather(r: Rewriter, op: ir.Gather, table: ir.Tensor, indices: ir.Tensor) -> ir.Tensor:
    """Looking up a constant table is multiplying it by rows with a single one."""
    rows = table.shape[op.axis]
    if table.data is None or table.dtype not in (ir.INT8, ir.INT16) or rows > LARGEST_ONE_HOT:
        cause = (
            "it picks by indices known only at run time, which this NPU can do only from a "
            f"constant 8- or 16-bit table of up to {LARGEST_ONE_HOT} rows"
        )
        raise r.refusal(cause, f"{USE_U85}, or do the lookup before the model")

    def matches(index: ir.Expr, row: ir.Expr) -> ir.Expr:
        gap = index.maximum(0).minimum(rows - 1) - row
        return (1 - gap * gap).maximum(0).cast(ir.INT8)

    numbers = ir.Tensor.constant(np.arange(rows, dtype=np.int32).reshape(1, 1, 1, rows))
    one_hot = r.map(matches, r.reshape(indices, (1, 1, indices.size, 1)), numbers)
    entries = np.moveaxis(table.data, op.axis, -1).reshape(-1, 1, 1, rows)

    def pick(weight: np.ndarray) -> ir.Tensor:
        bias = np.zeros(len(weight), np.int64)
        return r.add(ir.Conv(weight.astype(ir.INT8), bias, ir.Window()), one_hot)

    if table.dtype == ir.INT8:
        picked = r.map(lambda byte: byte.cast(ir.INT8), pick(entries))
    else:  # weights are bytes
        halves = pick(entries >> 8), pick(entries % 256 - 128)
        picked = r.map(lambda high, low: (high * 256 + low + 128).cast(ir.INT16), *halves)
    outer = int(np.prod(table.shape[: op.axis]))
    if outer > 1:
        picked = r.add(
            ir.Transpose((1, 0, 2)),
            r.reshape(picked, (indices.size, outer, picked.shape[3] // outer)),
        )
    return r.reshape(picked, result_shape(op, table, indices))


def refuse_wide_matmul(r: Rewriter, op: ir.MatMul, a: ir.Tensor, _: ir.Tensor) -> None:
    if a.dtype == ir.INT16:
        cause = "it multiplies two 16-bit activations as matrices, which this NPU cannot"
        raise r.refusal(cause, f"{USE_U85}, or quantize the layer to 8 bits")


def any_argmax(r: Rewriter, op: ir.Reduce, x: ir.Tensor) -> ir.Tensor | None:
    return argmax_by_maximum(r, op, x) if op.kind == "argmax" else None


def maximum_by_halves(r: Rewriter, op: ir.Reduce, x: ir.Tensor) -> ir.Tensor | None:
    """Pooling takes no int32, so compare the two halves of the axis until one element is left."""
    if (op.kind, x.dtype) != ("max", ir.INT32):
        return None
    (axis,) = op.axes
    while (size := x.shape[axis]) > 1:
        halves = range((size + 1) // 2), range(size // 2, size)
        x = r.map(ir.Expr.maximum, *(r.slice(x, axis, half) for half in halves))
    return x


def seal_wide_sum(r: Rewriter, op: ir.Conv | ir.MatMul, *inputs: ir.Tensor) -> ir.Tensor | None:
    """Vela hands a 48-bit sum that is only narrowed to the operator that reads it, and that one's
    multiplier then loses half its bits. Adding zero keeps them apart."""
    if inputs[0].dtype != ir.INT16 or (op.rescale and np.any(op.rescale.factor != 1)):
        return None
    total = r.graph.add(op, *inputs, layer=r.layer).output
    return r.map(lambda x: x + 0, total) if total.dtype == ir.INT32 else total


def _extended(rules: OperatorRules, further: OperatorRules) -> OperatorRules:
    return {op: (*rules.get(op, ()), *further.get(op, ())) for op in {*rules, *further}}


U85_RULES = _extended(
    _extended({ir.Gather: (fixed_gather,), ir.Op: (refuse_floats,)}, OPERATOR_RULES),
    {ir.Conv: (seal_wide_sum,), ir.MatMul: (seal_wide_sum,)},
)
U55_RULES = {  # and the U65's
    **_extended(U85_RULES, {ir.Reduce: (any_argmax, maximum_by_halves)}),
    ir.MatMul: (refuse_wide_matmul, *U85_RULES[ir.MatMul]),
    ir.Gather: (fixed_gather, one_hot_gather),
}
