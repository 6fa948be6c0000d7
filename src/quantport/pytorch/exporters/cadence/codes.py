"""Finds the integers on either side of a layer."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from quantport.pytorch.compat import decomposed
from quantport.pytorch.exporters.common import Editor

QUANTIZE = decomposed.quantize_per_tensor.default
DEQUANTIZE = decomposed.dequantize_per_tensor.default
BYTES = (torch.int8, torch.uint8)


class Codes(NamedTuple):
    """A node that holds integers, with their quantization parameters."""

    node: Node
    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    @property
    def grid(self) -> tuple[Any, ...]:
        return self[1:]

    def real(self, code: int) -> float:
        return (code - self.zero_point) * self.scale

    def dequantize(self, editor: Editor, node: Node) -> Node:
        """Dequantizes `node`, which has the same quantization parameters as these codes."""
        return editor.call(DEQUANTIZE, node, *self.grid)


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
