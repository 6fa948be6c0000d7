"""The options of pools that PyTorch's exporter gets wrong."""

from typing import Any

import numpy as np
import torch
from onnxscript import ir

from quantport.pytorch.exporters.common import Editor, refusal
from quantport.pytorch.nodes import argument, arguments, layer_name

aten = torch.ops.aten


def expand_divisors(editor: Editor) -> None:
    """Rewrites `divisor_override` as a plain average, times the pool's result for all ones."""
    node: Any
    for node in editor.calls_of(aten.avg_pool2d.default, aten.avg_pool3d.default):
        if argument(node, "divisor_override") is None:
            continue
        x, *window, _, divisor = arguments(node)
        shape = x.meta["val"].shape[-2 if node.target == aten.avg_pool2d.default else -3 :]
        if not all(isinstance(size, int) for size in shape):
            raise refusal("onnx", [layer_name(node)], "divisor_override needs a fixed image size")
        with editor.before(node):
            factors = node.target(torch.ones(1, *shape), *window, False, divisor)
            mean = editor.call(node.target, x, *window, False)
            editor.replace(node, editor.call(aten.mul.Tensor, mean, factors))


def spell_out_ceil_mode(graph: ir.Graph) -> None:
    """Replaces `ceil_mode` by padding. ONNX and PyTorch differ on when it drops a last window."""
    for node in graph:
        if node.op_type in ("AveragePool", "MaxPool") and node.attributes.get_int("ceil_mode"):
            _pad_instead(graph, node)


def _pad_instead(graph: ir.Graph, node: ir.Node) -> None:
    x, attributes = node.inputs[0], node.attributes
    assert x is not None
    if x.shape is None or not all(isinstance(size, int) for size in x.shape[2:]):
        return
    sizes, kernel = np.array(x.shape[2:]), np.array(attributes.get_ints("kernel_shape"))
    rank = len(kernel)
    strides = np.array(attributes.get_ints("strides", [1] * rank))
    span = (kernel - 1) * np.array(attributes.get_ints("dilations", [1] * rank)) + 1
    before, after = np.array(attributes.get_ints("pads", [0] * 2 * rank)).reshape(2, rank)
    last_start = -((span - sizes - before - after) // strides) * strides
    last_start -= strides * (last_start >= sizes + before)
    overhang = np.maximum(0, last_start + span - sizes - before - after)
    if attributes.get_int("count_include_pad"):  # the padding counts, but the overhang does not
        amounts = ir.node(
            "Constant", [], {"value_ints": [0, 0, *before.tolist(), 0, 0, *after.tolist()]}
        )
        padded = ir.node("Pad", [x, amounts.outputs[0]])
        graph.insert_before(node, [amounts, padded])
        node.replace_input_with(0, padded.outputs[0])
        attributes.add(ir.AttrInt64("count_include_pad", 0))
        before = after = np.zeros_like(before)
    attributes.add(ir.AttrInt64s("pads", [*before.tolist(), *(after + overhang).tolist()]))
    attributes.add(ir.AttrInt64("ceil_mode", 0))
