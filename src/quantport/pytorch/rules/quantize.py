"""Quantize and dequantize: where a value gets its grid."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import Constant, Quantized, Value

decomposed = torch.ops.quantized_decomposed


def _numbers(b: Builder, parameters: Sequence[Any]) -> list[Any]:
    if any(isinstance(x, Value) and not isinstance(x, Constant) for x in parameters):
        raise b.refusal("its scale is computed at run time", "Use static quantization")
    return [x.data.item() if isinstance(x, Constant) else x for x in parameters]


def _scaled(b: Builder, codes: Grid, scale: float, zero_point: int) -> Grid:
    """The grid of the real numbers that the integers on `codes` stand for."""
    grid = replace(codes, scale=scale, zero_point=codes.zero_point + zero_point)
    if not 0 < scale < math.inf:
        raise b.refusal(f"its scale is {scale}", "Calibrate the model on finite data")
    return grid


@rule(decomposed.quantize_per_tensor)
def quantize(b: Builder, x: Value, *parameters: Any) -> Value:
    scale, zero_point, low, high, *_ = _numbers(b, parameters)
    codes = Grid.spanning(low, high)
    return Quantized(b, x.quantize(_scaled(b, codes, scale, zero_point)), codes)


@rule(decomposed.dequantize_per_tensor)
def dequantize(b: Builder, x: Value, *parameters: Any) -> Value:
    scale, zero_point, low, high, *_ = _numbers(b, parameters)
    known = x.exact()
    codes = known.grid if known and known.grid.scale == 1 else Grid.spanning(low, high)
    # Converting these codes again is work done for the layer that reads them.
    reader = next((user for user in b.node.users if user.op == "call_function"), b.node)
    grid = _scaled(b, codes, scale, zero_point)
    return Quantized(replace(b, node=reader), x.quantize(codes), grid)
