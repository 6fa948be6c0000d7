"""Keeps a default ONNX Runtime session from computing something else than the file says.

The runtime makes one integer kernel of a product between quantize/dequantize pairs, even where that
kernel cannot express it. A `Sum` of one operand changes nothing, and hides the pattern.
"""

from typing import Any

import numpy as np
from onnxscript import ir

from quantport.pytorch.exporters.onnx.storage import constant

# The runtime moves a quantize/dequantize pair across these operators.
_MOVING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def prevent_lossy_fusions(graph: ir.Graph) -> None:
    for node in graph:
        is_lossy = _RULES.get(node.op_type)
        if is_lossy and (x := _dequantizer(node.inputs[0])) and is_lossy(node, x):
            _hide(graph, node, 0)
        if node.op_type in ("Gemm", "MatMul") and _would_round_its_input(node):
            _hide(graph, node, 1)


def _hide(graph: ir.Graph, node: ir.Node, index: int) -> None:
    fence = ir.node("Sum", [node.inputs[index]], name=f"{node.name}_unfused_{index}")
    graph.insert_before(node, fence)
    node.replace_input_with(index, fence.outputs[0])


def _would_round_its_input(product: ir.Node) -> bool:
    """The kernel for quantized weights alone rounds their input to int8. It takes no `transB`."""
    x, weight = map(_dequantizer, product.inputs[:2])
    if weight is None or _operand(weight, 0) is None or product.attributes.get_int("transB"):
        return False
    zero_point = None if x is None else _operand(x, 2)
    return zero_point is None or zero_point.itemsize > 1


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value else None
    if node is not None and node.op_type in _MOVING:
        return _dequantizer(node.inputs[0])
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _operand(node: ir.Node, index: int) -> np.ndarray | None:
    return constant(node.inputs[index]) if index < len(node.inputs) else None


def _changes_grid(quantizer: ir.Node, x: ir.Node) -> bool:
    """Two pairs in a row would become one, with a scale that the next bias does not count in."""
    operands: list[Any] = [(_operand(quantizer, i), _operand(x, i)) for i in (1, 2)]
    return not all(np.array_equal(*pair) for pair in operands)


def _has_no_kernel(product: ir.Node, x: ir.Node) -> bool:
    weight = _dequantizer(product.inputs[1])
    if weight is None:
        return _operand(product, 1) is not None  # float weights would be rounded to int8
    x_scale, scales, zero_points = _operand(x, 1), _operand(weight, 1), _operand(weight, 2)
    if x_scale is None or scales is None or x_scale.size > 1 or scales.ndim > 1:
        return True  # the kernels take one scale for the input, and one for each output channel
    if scales.size > 1 and weight.attributes.get_int("axis", 1) != _channel_axis(product):
        return True
    if product.op_type == "Conv" and zero_points is not None and len(np.unique(zero_points)) > 1:
        return True
    return len(product.inputs) > 2 and not _fits_accumulator(product.inputs[2], x_scale * scales)


def _channel_axis(product: ir.Node) -> int:
    return 0 if product.op_type == "Conv" or product.attributes.get_int("transB") else 1


def _fits_accumulator(bias: ir.Value | None, step: np.ndarray) -> bool:
    """Whether the bias is, or can become, an int32 that counts the accumulator's steps."""
    if bias is None:
        return True
    if dequantizer := _dequantizer(bias):
        scales = _operand(dequantizer, 1)
        return scales is not None and _agree(scales, step)
    values = constant(bias)
    return values is None or bool(np.abs(values).max() < 2**30 * step.min())


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.size == b.size or 1 in (a.size, b.size)) and np.allclose(a, b, rtol=1e-5, atol=0)


_RULES = {
    "QuantizeLinear": _changes_grid,
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _has_no_kernel),
}
