"""Fuses dequantize, layer and quantize into Cadence's operators, whichever quantizer made them.

Cadence's own fusion takes only its own quantizers' graphs: it drops a bias that is not quantized.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from quantport.pytorch.exporters.cadence.codes import (
    BYTES,
    DEQUANTIZE,
    QUANTIZE,
    Codes,
    entering,
    fixed_point,
    leaving,
)
from quantport.pytorch.exporters.cadence.weighted import fuse_embedding, fuse_weighted
from quantport.pytorch.exporters.common import Editor, expand_adaptive_max, refusal, settle_weights
from quantport.pytorch.nodes import argument, arguments, layer_name, operator_name
from quantport.pytorch.ops import CANONICAL

aten, cadence = torch.ops.aten, torch.ops.cadence


def fuse(editor: Editor) -> None:
    """Fuses every layer that Cadence has an operator for. The others stay in float."""
    for check in editor.calls_of(aten._assert_tensor_metadata.default):
        editor.graph.erase_node(check)
    settle_weights(editor)
    expand_adaptive_max(editor)
    for node in editor.calls_of(QUANTIZE):
        with editor.before(node):
            _settle_clamps(editor, node)
    for node in list(editor.graph.nodes):
        if node.users and (rule := _RULES.get(operator_name(node))):
            with editor.before(node):
                rule(editor, node)
    editor.graph.eliminate_dead_code()
    for node in editor.calls_of(*CANONICAL - {QUANTIZE, DEQUANTIZE}):
        if not editor.is_fixed(node):
            reason = "Cadence's activations have one fixed scale for each tensor"
            raise refusal("cadence", [layer_name(node)], reason)
        editor.replace(node, editor.constant(editor.value(node)))


def _settle_clamps(editor: Editor, node: Any) -> None:
    """Cadence's kernels saturate at the limits of their type, and clamp in no other way."""
    codes = Codes(*node.args)
    source, limits = node.args[0], torch.iinfo(codes.dtype)
    low, high = codes.real(codes.low), codes.real(codes.high)
    clamps = []
    while bounds := _clamp_bounds(source):
        if bounds[0] > high or bounds[1] < low:
            break
        clamps.append(source)
        low, high, source = max(low, bounds[0]), min(high, bounds[1]), source.args[0]
    slack = 1.5 * codes.scale  # a symmetric range leaves out the lowest code, which does no harm
    cuts_below = low > codes.real(limits.min) + (slack if low else codes.scale / 2)
    cuts_above = high < codes.real(limits.max) - codes.scale / 2
    is_relu = cuts_below and not cuts_above and low == 0 and codes.dtype in BYTES
    if (cuts_below or cuts_above) and not is_relu:
        source = editor.call(aten.hardtanh.default, source, low, high)
    grid = (codes.scale, codes.zero_point, limits.min, limits.max, codes.dtype)
    result = editor.call(QUANTIZE, source, *grid)
    if is_relu:
        zero = codes.zero_point
        result = editor.call(cadence.quantized_relu.per_tensor, result, zero, zero, *fixed_point(1))
    editor.replace(node, result)
    for clamp in clamps:
        if not clamp.users:
            editor.graph.erase_node(clamp)


def _clamp_bounds(node: Any) -> tuple[float, float] | None:
    name = operator_name(node)
    if name in ("relu", "relu6"):
        return 0, 6 if name == "relu6" else math.inf
    if name not in ("hardtanh", "clamp") or len(node.all_input_nodes) > 1:
        return None
    low, high = arguments(node)[1:]
    return -math.inf if low is None else low, math.inf if high is None else high


def _move(editor: Editor, node: Any) -> None:
    """Reshapes or slices the integers and not the floats, so that the next layer can be fused."""
    if x := entering(node.args[0]):
        moved = editor.call(node.target, x.node, *node.args[1:])
        editor.replace(node, x.dequantize(editor, moved))


def _requantize(editor: Editor, node: Any) -> None:
    x, out = entering(node.args[0]), Codes(*node.args)
    if x and (x.scale, x.zero_point, x.dtype) == (out.scale, out.zero_point, out.dtype):
        editor.replace(node, x.node)
    elif x and torch.int32 not in (x.dtype, out.dtype):
        grids = (*x[:3], out.scale, out.zero_point, out.dtype)
        editor.replace(node, editor.call(cadence.requantize.per_tensor, *grids))


def _concatenate(editor: Editor, node: Any) -> None:
    parts: list[Any] = list(map(entering, node.args[0]))
    if all(parts) and len({part.grid for part in parts}) == 1:
        joined = editor.call(node.target, [part.node for part in parts], *node.args[1:])
        editor.replace(node, parts[0].dequantize(editor, joined))


def _max_pool(editor: Editor, node: Any) -> None:
    x, (kernel, stride, *sizes, ceil_mode) = entering(node.args[0]), arguments(node)[1:]
    # In ceil mode, Cadence keeps a last window that PyTorch drops if it starts in the padding.
    if x and x.dtype in BYTES and node.meta["val"].dim() == 4 and not ceil_mode:
        window = [(list(size) * 2)[:2] for size in (kernel, stride or kernel, *sizes)]
        pooled = editor.call(cadence.quantized_max_pool2d_nchw.default, x.node, *window, False)
        editor.replace(node, x.dequantize(editor, pooled))


def _average_pool(editor: Editor, node: Any) -> None:
    """Pads `x` explicitly, since Cadence also counts the part of a window beyond the padding."""
    x, kernel, stride, padding, ceil_mode, counts_padding, *divisor = arguments(node)
    if not (ceil_mode and counts_padding):
        return
    rank = 1 + len(divisor)
    padding = (list(padding) * rank)[:rank]
    if any(padding):
        x = editor.call(aten.constant_pad_nd.default, x, [p for p in padding[::-1] for _ in "lr"])
    y = editor.call(node.target, x, kernel, stride, [0] * rank, True, False, *divisor)
    for axis in range(-rank, 0):  # a last window that starts in the padding is dropped
        y = editor.call(aten.slice.Tensor, y, axis, 0, node.meta["val"].shape[axis])
    editor.replace(node, y)


def _between(operands: int, *dtypes: torch.dtype) -> Callable[..., Callable[[Editor, Any], None]]:
    """A rule for a layer whose first operands and result are all codes of one of `dtypes`.

    The function takes the node, those codes and the result's, and returns a call or None.
    """

    def decorate(function: Callable[..., Any]) -> Callable[[Editor, Any], None]:
        def rule(editor: Editor, node: Any) -> None:
            sides: list[Any] = [*map(entering, node.args[:operands]), leaving(node)]
            if not all(sides) or {side.dtype for side in sides} not in [{t} for t in dtypes]:
                return
            if call := function(node, *sides):
                editor.replace(sides[-1].node, editor.call(*call))

        return rule

    return decorate


@_between(2, *BYTES)
def _add(node: Node, a: Codes, b: Codes, out: Codes) -> Any:
    if argument(node, "alpha") != 1 or len({x.node.meta["val"].shape for x in (a, b)}) > 1:
        return None
    return cadence.quantized_add.per_tensor, *a[:3], *b[:3], out.scale, out.zero_point


@_between(2, *BYTES, torch.int16)
def _matmul(node: Node, a: Codes, b: Codes, out: Codes) -> Any:
    left, right = (x.node.meta["val"].shape for x in (a, b))
    if min(len(left), len(right)) < 2 or left[:-2] != right[:-2]:
        return None
    operands = (a.node, a.zero_point, b.node, b.zero_point, None)
    ratio = fixed_point(a.scale * b.scale / out.scale)
    return cadence.quantized_matmul.default, *operands, *ratio, out.zero_point, False


@_between(1, *BYTES)
def _layer_norm(node: Node, x: Codes, out: Codes) -> Any:
    shape, weight, bias, eps = arguments(node)[1:5]
    if len(shape) != 1:  # the kernel normalizes the last axis, whatever it is told
        return None
    affine = (weight or torch.ones(shape), bias or torch.zeros(shape))
    operator = cadence.quantized_layer_norm.per_tensor
    return operator, *x[:3], shape, *affine, eps, out.scale, out.zero_point


_MOVES = "view reshape flatten permute transpose t squeeze unsqueeze slice select alias"
_RULES: dict[str, Callable[[Editor, Any], None]] = {
    **dict.fromkeys(_MOVES.split(), _move),
    **dict.fromkeys(("linear", "conv1d", "conv2d", "convolution"), fuse_weighted),
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d"), _average_pool),
    "add": _add,
    "cat": _concatenate,
    "embedding": fuse_embedding,
    "layer_norm": _layer_norm,
    "max_pool2d": _max_pool,
    "quantize_per_tensor": _requantize,
}
