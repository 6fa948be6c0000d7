"""Finds the integers on either side of a layer, and fuses the layers that have weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from quantport.pytorch.compat import decomposed
from quantport.pytorch.exporters.common import Editor
from quantport.pytorch.exporters.common.normalization import weight_of
from quantport.pytorch.nodes import argument, operator_name

aten, cadence = torch.ops.aten, torch.ops.cadence
QUANTIZE = decomposed.quantize_per_tensor.default
DEQUANTIZE = decomposed.dequantize_per_tensor.default
BYTES = (torch.int8, torch.uint8)
_INT16, _INT32 = torch.iinfo(torch.int16), torch.iinfo(torch.int32)
# The types of activations and weights that have a kernel.
_TYPES = {(torch.int8, torch.int8), (torch.uint8, torch.uint8), (torch.int16, torch.int8)}


class Codes(NamedTuple):
    """A node that holds integers, with their quantization parameters."""

    node: Node
    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    def real(self, code: int) -> float:
        return (code - self.zero_point) * self.scale

    def dequantize(self, editor: Editor, node: Node) -> Node:
        """Dequantizes `node`, which has the same quantization parameters as these codes."""
        return editor.call(DEQUANTIZE, node, *self[1:])


def entering(node: Any) -> Codes | None:
    """The codes that `node` dequantizes, if that is what it does."""
    if getattr(node, "target", None) is not DEQUANTIZE or node.meta["val"].dtype != torch.float32:
        return None
    return Codes(*node.args)


def leaving(node: Node) -> Codes | None:
    """The codes that `node` is quantized to, if nothing else reads it."""
    readers: list[Any] = list(node.users)
    if len(readers) != 1 or readers[0].target is not QUANTIZE:
        return None
    return Codes(readers[0], *readers[0].args[1:])


def fixed_point(ratio: float) -> tuple[int, int]:
    """The multiplier and shift for `ratio = multiplier / 2**31 * 2**shift`."""
    fraction, shift = math.frexp(ratio)
    return min(round(fraction * 2**31), 2**31 - 1), shift


def each_axis(sizes: Sequence[int], rank: int) -> list[int]:
    """ATen lets one size stand for all axes."""
    return (list(sizes) * rank)[:rank]


def fuse_embedding(editor: Editor, node: Any) -> Node | None:
    table, indices = weight_of(editor, node.args[0]), node.args[1]
    if not table or table.axis or table.codes.dtype not in BYTES:
        return None
    if indices.meta["val"].dtype != torch.int64 or indices.meta["val"].dim() not in (1, 2):
        return None
    shape = table.scales.shape or (len(table.codes),)
    offsets = None if table.is_symmetric else table.zero_points.to(table.codes.dtype).expand(shape)
    rows = (table.codes, table.scales.expand(shape), offsets)
    return editor.call(cadence.quantized_embedding_byte.default, *rows, indices)


def fuse_weighted(editor: Editor, node: Any) -> Node | None:
    """A linear layer, or a convolution over one or two axes."""
    x, weight, out = entering(node.args[0]), weight_of(editor, node.args[1]), leaving(node)
    bias = argument(node, "bias")
    if not x or not weight or weight.axis or weight.scales.dim() > 1 or not editor.is_fixed(bias):
        return None
    is_batched = node.meta["val"].dim() == weight.codes.dim()
    if not is_batched or weight.codes.dim() > 4 or argument(node, "transposed"):
        return None
    channels = len(weight.codes)
    bias = editor.value(bias).double().expand(channels) if bias else torch.zeros(channels)
    units = x.scale * weight.scales.double().expand(channels)  # of each channel's sum
    zero_points = weight.zero_points.unique()
    if len(zero_points) > 1:
        return None
    layer = _WeightedLayer(editor, node, weight.codes, int(zero_points))
    is_direct = len(units.unique()) == 1 and (bias / units).abs().max() < _INT32.max / 2
    if out and is_direct and out.dtype == x.dtype and (x.dtype, weight.codes.dtype) in _TYPES:
        return out.dequantize(editor, layer.call(x, (bias / units).round(), float(units[0]), out))
    if weight.codes.dtype == torch.int8 and x.dtype in (*BYTES, torch.int16):
        return _scaled_by_channel(layer, x, bias, units, out)
    return None


def _scaled_by_channel(
    layer: "_WeightedLayer", x: Codes, bias: Tensor, units: Tensor, out: Codes | None
) -> Node:
    """Cadence has one scale for all weights. So the sums get 16 bits, and are scaled in float.

    (`quantized_linear` takes a multiplier for each channel, but its HiFi kernel reads only one.)
    """
    editor = layer.editor
    steps = (layer.weight.long() - layer.zero_point).flatten(1)
    reach = steps.abs().sum(1) * max(x.high - x.zero_point, x.zero_point - x.low)
    if out:  # a sum that saturates the output anyway needs no room
        ends = torch.stack([out.real(end) - bias for end in (out.low, out.high)])
        reach = torch.minimum(reach, ends.abs().amax(0) / units)
    step = max(1.0, float(reach.max()) / _INT16.max)
    wide = (_INT16.min, _INT16.max, torch.int16)
    if x.dtype != torch.int16:
        widening = (1.0, x.zero_point, 1.0, 0, torch.int16)
        x = Codes(editor.call(cadence.requantize.per_tensor, x.node, *widening), x.scale, 0, *wide)
    sums = Codes(layer.node, step, 0, *wide)
    y = sums.dequantize(editor, layer.call(x, torch.zeros_like(bias), 1.0, sums))
    shape = [-1] + [1] * (layer.weight.dim() - 2)
    y = editor.call(aten.mul.Tensor, y, units.float().reshape(shape))
    return editor.call(aten.add.Tensor, y, bias.float().reshape(shape)) if bias.any() else y


@dataclass(frozen=True)
class _WeightedLayer:
    editor: Editor
    node: Node
    weight: Tensor
    zero_point: int  # of the weights

    def call(self, x: Codes, bias: Tensor, unit: float, out: Codes) -> Node:
        """The fused operator, whose sums and `bias` count steps of `unit`."""
        call, bias, ratio = self.editor.call, bias.to(torch.int32), fixed_point(unit / out.scale)
        zero_points = (x.zero_point, self.zero_point)
        if operator_name(self.node) == "linear":
            rest: tuple[Any, ...] = (*zero_points, *ratio, out.zero_point, None)
            return call(cadence.quantized_linear.per_tensor, x.node, self.weight, bias, *rest)

        rank, groups = self.weight.dim() - 2, argument(self.node, "groups")
        x, window = self._padded(x, rank)
        rest = (groups, *zero_points, unit, out.scale, out.zero_point, *ratio)
        image = cadence.quantized_conv2d_nchw.per_tensor
        if rank == 2 or x.dtype in BYTES:
            operator = image if rank == 2 else cadence.quantized_conv1d_ncl.per_tensor
            return call(operator, x.node, self.weight, bias, *window, *rest)
        # Only the two-dimensional kernel takes 16 bits.
        window = [[height, *size] for height, size in zip((1, 0, 1), window, strict=True)]
        row = call(aten.unsqueeze.default, x.node, 2)
        y = call(image, row, self.weight.unsqueeze(2), bias, *window, *rest)
        return call(aten.squeeze.dim, y, 2)

    def _padded(self, x: Codes, rank: int) -> tuple[Codes, list[list[int]]]:
        """The input, and the stride, padding and dilation, which must be even on both sides."""
        stride, dilation = (each_axis(argument(self.node, x), rank) for x in ("stride", "dilation"))
        padding = argument(self.node, "padding")
        if isinstance(padding, str):
            taps = self.weight.shape[2:] if padding == "same" else [1] * rank
            totals = [step * (size - 1) for step, size in zip(dilation, taps, strict=True)]
            padding = [total // 2 for total in totals]
            extra = [side for total in reversed(totals) for side in (0, total % 2)]
            if any(extra):
                pad = aten.constant_pad_nd.default
                x = x._replace(node=self.editor.call(pad, x.node, extra, x.zero_point))
        return x, [stride, each_axis(padding, rank), dilation]
