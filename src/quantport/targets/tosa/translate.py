"""Spells each operator and primitive that is left after the rewrites as its TOSA operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from quantport import ir
from quantport.targets.tosa.writer import BOOL, INT48, PROPAGATE_NAN, TYPES, TosaTensor, TosaWriter


class Translation(NamedTuple):
    flatbuffer: bytes
    layers: dict[str, str]  # where each tensor came from, by its name
    constant_bytes: dict[str, int]  # by layer


def translate(graph: ir.Graph) -> Translation:
    w = TosaWriter()
    values = {x: w.tensor(*x.type) for x in graph.sources}
    ports = list(values.values())
    for value in ports:
        w.block.addInput(value.name)

    def read(x: ir.Tensor) -> TosaTensor:
        return values[x] if x.data is None else w.constant(x.data)

    for node in graph.nodes:
        w.layer = node.layer
        if isinstance(node.op, ir.Map):
            values[node.output] = _map(w, node, read)
        else:
            spell = OPERATORS[type(node.op)]
            values[node.output] = spell(w, node.op, node.output, *map(read, node.inputs))
    for x in graph.sinks:
        value = read(x)
        if x.data is not None or value in ports:  # each output needs a buffer of its own
            value = w.op("IDENTITY", [value], value.shape, value.dtype)
        ports.append(value)
        w.block.addOutput(value.name)
    return Translation(w.serializer.serialize(), w.layers, w.constant_bytes)


def _accumulator(x: TosaTensor) -> np.dtype:
    return INT48 if x.dtype == ir.INT16 else ir.INT32


def _finish(w: TosaWriter, total: TosaTensor, rescale: ir.Rescale | None) -> TosaTensor:
    return w.rescale(total, rescale or ir.Rescale.by(1, ir.INT32, wide=True))


def _conv(w: TosaWriter, op: ir.Conv, y: ir.Tensor, x: TosaTensor) -> TosaTensor:
    name, weight, total = "CONV2D", op.weight, _accumulator(x)
    if op.groups > 1:
        name = "DEPTHWISE_CONV2D"
        weight = weight.transpose(1, 2, 0, 3).reshape(*op.window.kernel, op.groups, -1)
    inputs = [x, w.constant(weight), w.constant(op.bias.astype(total))]
    inputs += [w.scalar(op.zero_point, x.dtype), w.scalar(0, ir.INT8)]
    window = sum(op.window.padding, ()), op.window.stride, op.window.dilation
    return _finish(w, w.op(name, inputs, y.shape, total, *window, False, TYPES[total]), op.rescale)


def _matmul(w: TosaWriter, op: ir.MatMul, y: ir.Tensor, a: TosaTensor, b: TosaTensor) -> TosaTensor:
    inputs = [a, b, *(w.scalar(zero_point, a.dtype) for zero_point in op.zero_points)]
    return _finish(w, w.op("MATMUL", inputs, y.shape, _accumulator(a)), op.rescale)


def _max_pool(w: TosaWriter, op: ir.Pool, y: ir.Tensor, x: TosaTensor) -> TosaTensor:
    window = op.window.kernel, op.window.stride, sum(op.window.padding, ())
    return w.op("MAX_POOL2D", [x], *y.type, *window, PROPAGATE_NAN)


def _reduce(w: TosaWriter, op: ir.Reduce, y: ir.Tensor, x: TosaTensor) -> TosaTensor:
    (axis,) = op.axes
    if op.kind == "sum":
        return w.op("REDUCE_SUM", [x], *y.type, axis)
    if op.kind == "max":
        return w.op("REDUCE_MAX", [x], *y.type, axis, PROPAGATE_NAN)
    x = w.reshape(x, (1, *x.shape)) if y.rank == 1 else x  # ARGMAX drops the axis
    axis += y.rank == 1
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return w.reshape(w.op("ARGMAX", [x], shape, ir.INT32, axis, PROPAGATE_NAN), y.shape)


def _transpose(w: TosaWriter, op: ir.Transpose, y: ir.Tensor, x: TosaTensor) -> TosaTensor:
    return w.op("TRANSPOSE", [x], *y.type, op.order or (0,))


def _pad(w: TosaWriter, op: ir.Pad, y: ir.Tensor, x: TosaTensor) -> TosaTensor:
    return w.op("PAD", [x, w.sizes(sum(op.padding, ())), w.scalar(op.value, x.dtype)], *y.type)


def _slice(w: TosaWriter, op: ir.Slice, y: ir.Tensor, x: TosaTensor) -> TosaTensor:
    starts = [kept.start for kept in op.ranges]
    return w.op("SLICE", [x, w.sizes(starts), w.sizes(y.shape)], *y.type)


def _rows(w: TosaWriter, table: TosaTensor, indices: TosaTensor, shape: ir.Shape) -> TosaTensor:
    """The rows of a (1, rows, width) table."""
    indices = w.reshape(indices, (1, int(np.prod(indices.shape))))
    picked = w.op("GATHER", [table, indices], (*indices.shape, table.shape[2]), table.dtype)
    return w.reshape(picked, shape)


def _gather(
    w: TosaWriter, op: ir.Gather, y: ir.Tensor, x: TosaTensor, indices: TosaTensor
) -> TosaTensor:
    return _rows(w, x, w.clamp(indices, 0, x.shape[1] - 1), y.shape)


OPERATORS: dict[type, Callable[..., TosaTensor]] = {
    ir.Conv: _conv,
    ir.MatMul: _matmul,
    ir.Pool: _max_pool,
    ir.Reduce: _reduce,
    ir.Reshape: lambda w, op, y, x: w.reshape(x, y.shape),
    ir.Transpose: _transpose,
    ir.Pad: _pad,
    ir.Slice: _slice,
    ir.Concat: lambda w, op, y, *inputs: w.op("CONCAT", inputs, *y.type, op.axis),
    ir.Gather: _gather,
}


def _map(w: TosaWriter, node: ir.Node, read: Callable[[ir.Tensor], TosaTensor]) -> TosaTensor:
    assert isinstance(node.op, ir.Map)
    constants: list[Any] = [x.data for x in node.inputs]
    values: dict[ir.Expr, TosaTensor] = {}  # of the subexpressions that depend on a variable

    def value(expr: ir.Expr) -> TosaTensor:
        if expr in values:
            return values[expr]
        return w.constant(np.array(expr.evaluate(constants), ndmin=node.output.rank))

    for expr in node.op.body.walk():
        if expr.kind == "operand" and constants[expr.detail] is None:
            values[expr] = read(node.inputs[expr.detail])
        elif any(arg in values for arg in expr.args):
            values[expr] = PRIMITIVES[expr.kind](w, expr, *map(value, expr.args))
    return value(node.op.body)


def _binary(name: str, *attributes: Any) -> Callable[..., TosaTensor]:
    return lambda w, expr, a, b: w.elementwise(name, a, b, *attributes)


def _unary(name: str) -> Callable[..., TosaTensor]:
    return lambda w, expr, x: w.op(name, [x], x.shape, expr.dtype)


def _multiply(w: TosaWriter, expr: ir.Expr, a: TosaTensor, b: TosaTensor) -> TosaTensor:
    shape = np.broadcast_shapes(a.shape, b.shape)
    return w.op("MUL", [a, b, w.scalar(expr.detail or 0, ir.INT8)], shape, a.dtype)


def _extreme(w: TosaWriter, expr: ir.Expr, a: TosaTensor, b: TosaTensor) -> TosaTensor:
    if a.dtype != ir.FLOAT32:
        return w.elementwise(expr.kind.upper(), a, b, PROPAGATE_NAN)
    # TOSA's own operators treat NaN and signed zeros otherwise than the IR's do.
    shape = np.broadcast_shapes(a.shape, b.shape)
    first_wins = w.op("GREATER", [a, b] if expr.kind == "maximum" else [b, a], shape, BOOL)
    return w.op("SELECT", [first_wins, a, b], shape, a.dtype)


def _table(w: TosaWriter, expr: ir.Expr, x: TosaTensor) -> TosaTensor:
    if expr.detail.itemsize == x.dtype.itemsize:
        return w.op("TABLE", [x, w.constant(expr.detail)], x.shape, expr.dtype)
    indices = w.rescale(x, ir.Rescale.by(1, ir.INT32), -128)
    return _rows(w, w.constant(expr.detail.reshape(1, -1, 1)), indices, x.shape)


PRIMITIVES: dict[str, Callable[..., TosaTensor]] = {
    "add": _binary("ADD"),
    "sub": _binary("SUB"),
    "mul": _multiply,
    "mul_shift": _multiply,
    "minimum": _extreme,
    "maximum": _extreme,
    "shift_left": _binary("LOGICAL_LEFT_SHIFT"),
    "shift_right": _binary("ARITHMETIC_RIGHT_SHIFT", False),
    "round_shift": _binary("ARITHMETIC_RIGHT_SHIFT", True),
    "leading_zeros": _unary("CLZ"),
    "cast": _unary("CAST"),
    "rescale": lambda w, expr, x: w.rescale(x, expr.detail[1], expr.detail[0]),
    "lookup": _table,
    "interpolate": _table,
}
