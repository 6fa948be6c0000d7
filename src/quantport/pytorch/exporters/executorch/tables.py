"""Keeps weights as integers in the file, and float copies of them out of the arena.

The runtime's embedding kernels are its only ones that read 4-bit codes and scales by group, and
they can read any subset of the rows. So a weight is stored as an embedding table, and a layer
dequantizes one slice of it at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from quantport.pytorch.compat import decomposed
from quantport.pytorch.exporters.common import Editor, Weight, weight_of
from quantport.pytorch.nodes import argument, arguments

aten = torch.ops.aten

# A dequantized slice may fill this many bytes, or this share of all the weights' size. Each
# slice adds a few hundred bytes to the file, so the share bounds their number.
_SLICE_BYTES = 52 * 1024
_SLICE_SHARE = 1 / 8
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.convolution)


@dataclass(frozen=True)
class EmbeddingTable:
    """A weight with a row for each channel."""

    weight: Weight
    codes: Tensor  # two to a byte if `is_packed`
    scales: Tensor
    zero_points: Tensor | None
    is_packed: bool

    @classmethod
    def of(cls, weight: Weight) -> "EmbeddingTable":
        codes, zero_points = weight.codes.movedim(weight.axis, 0).flatten(1), weight.zero_points
        if codes.dtype == torch.uint8:
            middle = 8 if codes.max() < 16 else 128
            codes, zero_points = (codes - middle).view(torch.int8), zero_points - middle
        is_packed = bool(codes.shape[1] % 2 == 0 and codes.min() >= -8 and codes.max() < 8)
        if is_packed:
            nibbles = (codes + 8).to(torch.uint8)
            codes = nibbles[:, ::2] << 4 | nibbles[:, 1::2]
        shape = weight.scales.shape or (len(codes),)
        offsets = zero_points.float().expand(shape) if zero_points.any() else None
        return cls(weight, codes, weight.scales.expand(shape), offsets, is_packed)

    def look_up(self, editor: Editor, indices: Node) -> Node:
        kernel = decomposed.embedding_4bit if self.is_packed else decomposed.embedding_byte
        limits = (-8, 7) if self.is_packed else (-128, 127)
        return editor.call(
            kernel.default, self.codes, self.scales, self.zero_points, *limits, indices
        )

    def channels(self, editor: Editor, rows: range) -> Node:
        """These output channels of the weight, in floats."""
        part = self.look_up(editor, editor.call(aten.arange.start, rows.start, rows.stop))
        shape = self.weight.codes.movedim(self.weight.axis, 0).shape
        if len(shape) > 2:
            part = editor.reshape(part, [len(rows), *shape[1:]])
        if self.weight.axis:
            part = editor.call(aten.movedim.int, part, 0, self.weight.axis)
        return part

    def slices(self, budget: float) -> list[range]:
        count = len(self.codes)
        step = max(1, int(budget * count / (4 * self.weight.codes.numel())))
        step = math.ceil(count / math.ceil(count / step))
        return [range(start, min(start + step, count)) for start in range(0, count, step)]


def read_weights_in_place(editor: Editor) -> None:
    tables = {}
    for node in list(editor.graph.nodes):
        weight = weight_of(editor, node)
        if weight and weight.codes.dtype == torch.int32:  # a bias is no larger as floats
            editor.replace(node, editor.constant(editor.value(node)))
        elif weight and weight.codes.ndim > 1 and weight.codes.itemsize == 1:
            tables[node] = EmbeddingTable.of(weight)
    budget = max(_SLICE_BYTES, _SLICE_SHARE * sum(table.codes.numel() for table in tables.values()))
    for node, table in tables.items():
        whole = None
        for user in [user for user in editor.graph.nodes if user in node.users]:
            with editor.before(user):
                if result := _in_place(editor, user, node, table, budget):
                    editor.replace(user, result)
                else:  # as late as can be, so that it does not wait in the arena
                    whole = whole or _whole(editor, table)
                    user.replace_input_with(node, whole)


def _in_place(
    editor: Editor, user: Any, node: Node, table: EmbeddingTable, budget: float
) -> Node | None:
    """The result of `user`, if it can do without the whole of the weight `node` in floats."""
    if table.weight.axis or argument(user, "weight") is not node:
        return None
    if user.target == aten.embedding.default:
        return table.look_up(editor, user.args[1])
    if user.target == aten.linear.default:
        return _linear(editor, user, table, budget)
    is_plain = argument(user, "groups") == 1 and not argument(user, "transposed")
    if user.target.overloadpacket in _CONVOLUTIONS and is_plain and len(table.slices(budget)) > 1:
        return _convolution(editor, user, table, budget)
    return None


def _whole(editor: Editor, table: EmbeddingTable) -> Node:
    if table.is_packed or table.scales.ndim == 2:
        return table.channels(editor, range(len(table.codes)))
    return table.weight.dequantize(editor)


def _linear(editor: Editor, node: Node, table: EmbeddingTable, budget: float) -> Node:
    x, _, bias = arguments(node)
    if not table.is_packed and table.zero_points is None:
        y = editor.call(decomposed.mixed_linear.default, x, table.codes, table.scales, None)
    else:  # transposing the activations spares a second copy of each slice
        columns = editor.call(aten.t.default, x)
        parts = [
            editor.call(aten.mm.default, table.channels(editor, rows), columns)
            for rows in table.slices(budget)
        ]
        joined = editor.call(aten.cat.default, parts) if len(parts) > 1 else parts[0]
        y = editor.call(aten.t.default, joined)
        y = editor.call(aten.contiguous.default, y)
    return y if bias is None else editor.call(aten.add.Tensor, y, bias)


def _convolution(editor: Editor, node: Node, table: EmbeddingTable, budget: float) -> Node:
    x, _, bias, *options = arguments(node)
    parts = []
    for rows in table.slices(budget):
        part = bias and editor.call(aten.slice.Tensor, bias, 0, rows.start, rows.stop)
        parts.append(editor.call(node.target, x, table.channels(editor, rows), part, *options))
    return editor.call(aten.cat.default, parts, 1 - table.weight.codes.ndim)
