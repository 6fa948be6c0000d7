"""Reads quantized constants, and brings them and their matrix products into one form."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quantport.pytorch.compat import decomposed
from quantport.pytorch.exporters.common.editor import Editor
from quantport.pytorch.nodes import argument, arguments

aten = torch.ops.aten
PER_TENSOR = decomposed.dequantize_per_tensor.default
PER_CHANNEL = decomposed.dequantize_per_channel.default
PER_GROUP = decomposed.dequantize_per_channel_group.default
DEQUANTIZERS = (PER_TENSOR, PER_CHANNEL, PER_GROUP)


@dataclass(frozen=True)
class Weight:
    """`(codes - zero_points) * scales`, with one pair of parameters for each block of codes."""

    codes: Tensor
    scales: Tensor  # float32: `[]` for the tensor, `[channels]` or `[channels, groups]`
    zero_points: Tensor  # int64, in the shape of the scales
    axis: int = 0  # of the channels

    @property
    def is_symmetric(self) -> bool:
        return not self.zero_points.any()

    def transposed(self) -> "Weight":
        return replace(self, codes=self.codes.T, axis=1 - self.axis if self.scales.ndim else 0)

    def dequantize(self, editor: Editor) -> Node:
        codes, limits = self.codes, torch.iinfo(self.codes.dtype)
        grid = (limits.min, limits.max, codes.dtype)
        if not self.scales.ndim:
            return editor.call(PER_TENSOR, codes, float(self.scales), int(self.zero_points), *grid)
        parameters = (self.scales, None if self.is_symmetric else self.zero_points)
        if self.scales.ndim == 1:
            return editor.call(PER_CHANNEL, codes, *parameters, self.axis, *grid)
        size = codes.shape[1] // self.scales.shape[1]
        return editor.call(PER_GROUP, codes, *parameters, *grid, size, torch.float32)


def weight_of(editor: Editor, node: Any) -> Weight | None:
    """The weight that `node` dequantizes to float32, if it does so."""
    if node.target not in DEQUANTIZERS or not editor.is_fixed(node):
        return None
    if node.meta["val"].dtype != torch.float32:
        return None
    codes, scales, zero_points = editor.value(arguments(node)[:3])
    shape = {PER_TENSOR: [], PER_CHANNEL: [-1], PER_GROUP: [*codes.shape[:1], -1]}[node.target]
    scales = torch.as_tensor(scales, dtype=torch.float32).reshape(shape)
    if zero_points is None:
        zero_points = torch.zeros_like(scales)
    axis = argument(node, "axis") % codes.ndim if node.target == PER_CHANNEL else 0
    return Weight(codes, scales, torch.as_tensor(zero_points).long().reshape(shape), axis)


def settle_weights(editor: Editor) -> None:
    """Stores every weight as integers, and makes each product with one a 2-D `linear`."""
    for node in editor.calls_of(*DEQUANTIZERS):
        if weight := weight_of(editor, node):
            with editor.before(node):
                editor.replace(node, weight.dequantize(editor))
    for node in editor.calls_of(aten.mm.default, aten.matmul.default, aten.addmm.default):
        _make_linear(editor, node)
    for node in editor.calls_of(aten.linear.default):
        _flatten_linear(editor, node)
    editor.graph.eliminate_dead_code()


def _make_linear(editor: Editor, node: Any) -> None:
    *bias, x, right = node.args
    if right.meta["val"].ndim != 2 or {argument(node, "alpha"), argument(node, "beta")} - {1, None}:
        return
    if bias and bias[0].meta["val"].ndim != 1:
        return
    with editor.before(node):
        if _is_transposition(right) and weight_of(editor, right.args[0]):
            rows = right.args[0]
        elif (weight := weight_of(editor, right)) and weight.scales.ndim < 2:
            rows = weight.transposed().dequantize(editor)
        else:
            return
        editor.replace(node, editor.call(aten.linear.default, x, rows, *bias))


def _is_transposition(node: Any) -> bool:
    if node.target in (aten.permute.default, aten.permute_copy.default):
        return node.args[1][0] % 2 == 1
    if node.target == aten.transpose.int:
        return sum(node.args[1:]) % 2 == 1
    return node.target in (aten.t.default, aten.numpy_T.default, aten.mT.default)


def _flatten_linear(editor: Editor, node: Any) -> None:
    x, weight, bias = arguments(node)
    if x.meta["val"].ndim == 2 or weight.meta["val"].ndim != 2:
        return
    with editor.before(node):
        rows, columns = editor.sizes(weight)
        y = editor.call(aten.linear.default, editor.reshape(x, [-1, columns]), weight, bias)
        editor.replace(node, editor.reshape(y, [*editor.sizes(x)[:-1], rows]))
