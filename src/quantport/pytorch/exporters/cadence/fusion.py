"""Fuses dequantize, layer and quantize into Cadence's operators, whichever quantizer made them.

Cadence's own fusion takes only its own quantizers' graphs: it drops a bias that is not quantized.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from quantport.pytorch.exporters.cadence import weighted
from quantport.pytorch.exporters.cadence.weighted import BYTES, Codes, entering, fixed_point
from quantport.pytorch.exporters.common import Editor, refusal
from quantport.pytorch.exporters.common.normalization import normalize
from quantport.pytorch.nodes import argument, arguments, layer_name, operator_name
from quantport.pytorch.ops import CANONICAL

aten, cadence = torch.ops.aten, torch.ops.cadence


def fuse(editor: Editor) -> None:
    """Fuses every layer that Cadence has an operator for. The others stay in float."""
    for check in editor.calls_of(aten._assert_tensor_metadata.default):
        editor.graph.erase_node(check)
    normalize(editor)
    editor.rewrite(editor.calls_of(weighted.QUANTIZE), _settle_clamps)
    editor.graph.eliminate_dead_code()
    ruled = [node for node in editor.graph.nodes if operator_name(node) in _RULES]
    editor.rewrite(ruled, lambda editor, node: _RULES[operator_name(node)](editor, node))
    editor.graph.eliminate_dead_code()
    for node in editor.calls_of(*CANONICAL - {weighted.QUANTIZE, weighted.DEQUANTIZE}):
        if not editor.is_fixed(node):
            reason = "Cadence's activations have one fixed scale for each tensor"
            raise refusal("cadence", [layer_name(node)], reason)
        editor.replace(node, editor.constant(editor.value(node)))


def _settle_clamps(editor: Editor, node: Any) -> Node:
    """Cadence's kernels saturate at the limits of their type, and clamp in no other way."""
    codes = Codes(*node.args)
    source, limits = node.args[0], torch.iinfo(codes.dtype)
    low, high = codes.real(codes.low), codes.real(codes.high)
    while bounds := _clamp_bounds(source):
        if bounds[0] > high or bounds[1] < low:
            break
        low, high, source = max(low, bounds[0]), min(high, bounds[1]), source.args[0]
    slack = 1.5 * codes.scale  # a symmetric range leaves out the lowest code, which does no harm
    cuts_below = low > codes.real(limits.min) + (slack if low else codes.scale / 2)
    cuts_above = high < codes.real(limits.max) - codes.scale / 2
    is_relu = cuts_below and not cuts_above and low == 0 and codes.dtype in BYTES
    if (cuts_below or cuts_above) and not is_relu:
        source = editor.call(aten.hardtanh.default, source, low, high)
    result = editor.call(node.target, source, *codes[1:3], limits.min, limits.max, codes.dtype)
    if is_relu:
        zero = codes.zero_point
        result = editor.call(cadence.quantized_relu.per_tensor, result, zero, zero, *fixed_point(1))
    return result


def _clamp_bounds(node: Any) -> tuple[float, float] | None:
    name = operator_name(node)
    if name in ("relu", "relu6"):
        return 0, 6 if name == "relu6" else math.inf
    if name not in ("hardtanh", "clamp") or len(node.all_input_nodes) > 1:
        return None
    low, high = arguments(node)[1:]
    return -math.inf if low is None else low, math.inf if high is None else high


def _move(editor: Editor, node: Any) -> Node | None:
    """Reshapes or slices the integers and not the floats, so that the next layer can be fused."""
    x = entering(node.args[0])
    return x.dequantize(editor, editor.call(node.target, x.node, *node.args[1:])) if x else None


def _requantize(editor: Editor, node: Any) -> Node | None:
    """Also removes the pair that is left behind a fused layer."""
    x, out = entering(node.args[0]), Codes(*node.args)
    if x and (x.scale, x.zero_point, x.dtype) == (out.scale, out.zero_point, out.dtype):
        return x.node
    if not x or torch.int32 in (x.dtype, out.dtype):
        return None
    return editor.call(cadence.requantize.per_tensor, *x[:3], out.scale, out.zero_point, out.dtype)


def _concatenate(editor: Editor, node: Any) -> Node | None:
    parts: list[Any] = list(map(entering, node.args[0]))
    if not all(parts) or len({part[1:] for part in parts}) != 1:
        return None
    joined = editor.call(node.target, [part.node for part in parts], *node.args[1:])
    return parts[0].dequantize(editor, joined)


def _max_pool(editor: Editor, node: Any) -> Node | None:
    x, (kernel, stride, *sizes, ceil_mode) = entering(node.args[0]), arguments(node)[1:]
    # In ceil mode, Cadence keeps a last window that PyTorch drops if it starts in the padding.
    if not x or x.dtype not in BYTES or node.meta["val"].dim() != 4 or ceil_mode:
        return None
    window = [weighted.each_axis(size, 2) for size in (kernel, stride or kernel, *sizes)]
    pooled = editor.call(cadence.quantized_max_pool2d_nchw.default, x.node, *window, False)
    return x.dequantize(editor, pooled)


def _average_pool(editor: Editor, node: Any) -> Node | None:
    """Pads `x` explicitly, since Cadence also counts the part of a window beyond the padding."""
    x, kernel, stride, padding, ceil_mode, counts_padding, *divisor = arguments(node)
    if not (ceil_mode and counts_padding):
        return None
    rank = 1 + len(divisor)
    padding = weighted.each_axis(padding, rank)
    if any(padding):
        x = editor.call(aten.constant_pad_nd.default, x, [p for p in padding[::-1] for _ in "lr"])
    y = editor.call(node.target, x, kernel, stride, [0] * rank, True, False, *divisor)
    for axis in range(-rank, 0):  # a last window that starts in the padding is dropped
        y = editor.call(aten.slice.Tensor, y, axis, 0, node.meta["val"].shape[axis])
    return y


def _sides(node: Node, operands: int, *dtypes: torch.dtype) -> list[Codes]:
    """The codes of the first operands and of the result, if they share one of `dtypes`."""
    sides: list[Any] = [*map(entering, node.args[:operands]), weighted.leaving(node)]
    return sides if all(sides) and {x.dtype for x in sides} in [{t} for t in dtypes] else []


def _add(editor: Editor, node: Node) -> Node | None:
    sides = _sides(node, 2, *BYTES)
    if len({x.node.meta["val"].shape for x in sides}) != 1 or argument(node, "alpha") != 1:
        return None
    a, b, out = sides
    total = editor.call(cadence.quantized_add.per_tensor, *a[:3], *b[:3], out.scale, out.zero_point)
    return out.dequantize(editor, total)


def _matmul(editor: Editor, node: Any) -> Node | None:
    left, right = (x.meta["val"].shape for x in node.args)
    sides = _sides(node, 2, *BYTES, torch.int16)
    if not sides or min(len(left), len(right)) < 2 or left[:-2] != right[:-2]:
        return None
    a, b, out = sides
    operands = (a.node, a.zero_point, b.node, b.zero_point, None)
    rest = (*fixed_point(a.scale * b.scale / out.scale), out.zero_point, False)
    return out.dequantize(editor, editor.call(cadence.quantized_matmul.default, *operands, *rest))


def _layer_norm(editor: Editor, node: Node) -> Node | None:
    shape, weight, bias, eps = arguments(node)[1:5]
    sides = _sides(node, 1, *BYTES)
    if not sides or len(shape) != 1:  # the kernel normalizes the last axis, whatever it is told
        return None
    x, out = sides
    affine = (weight or torch.ones(shape), bias or torch.zeros(shape))
    operands = (*x[:3], shape, *affine, eps, out.scale, out.zero_point)
    return out.dequantize(editor, editor.call(cadence.quantized_layer_norm.per_tensor, *operands))


_MOVES = "view reshape flatten permute transpose t squeeze unsqueeze slice select alias"
_RULES: dict[str, Any] = {
    **dict.fromkeys(_MOVES.split(), _move),
    **dict.fromkeys(("linear", "conv1d", "conv2d", "convolution"), weighted.fuse_weighted),
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d"), _average_pool),
    "add": _add,
    "cat": _concatenate,
    "embedding": weighted.fuse_embedding,
    "layer_norm": _layer_norm,
    "max_pool2d": _max_pool,
    "quantize_per_tensor": _requantize,
}
