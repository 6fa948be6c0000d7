"""`torchao`: quantization by blocks of any shape, which `quantize_` models export as."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantport.pytorch.ops.canonical import ZeroPoint, cast, dequantize, limits, quantize
from quantport.pytorch.ops.dialects.decomposed import Range
from quantport.pytorch.ops.registry import Dialect, Form

dialect = Dialect("torchao")


def _blocks(x: Tensor, block_size: Sequence[int]) -> list[int]:
    return [size // block for size, block in zip(x.shape, block_size, strict=True)]


@dialect.rewrite(Form.EITHER, "quantize_affine")
def quantize_affine(
    x: Tensor, block_size: Sequence[int], scale: Tensor, zero_point: ZeroPoint, *rest: Any
) -> Tensor:
    dtype, *bounds = rest
    return quantize(x, scale, zero_point, dtype, bounds, _blocks(x, block_size))


@dialect.rewrite(Form.EITHER, "dequantize_affine")
def dequantize_affine(
    x: Tensor, block_size: Sequence[int], scale: Tensor, zero_point: ZeroPoint, *rest: Any
) -> Tensor:
    _, *bounds, dtype = rest
    y = dequantize(x, scale, zero_point, bounds, _blocks(x, block_size))
    return cast(y, dtype) if isinstance(dtype, torch.dtype) else y  # the default comes as a number


@dialect.rewrite(Form.DYNAMIC, "choose_qparams_affine")
def choose_qparams_affine(
    x: Tensor, mapping: str, block_size: Sequence[int], dtype: torch.dtype, *options: Any
) -> tuple[Tensor, Tensor]:
    *bounds, eps, scale_dtype, zero_point_dtype, keepdim = options
    low, high = limits(dtype, bounds)
    eps = torch.finfo(x.dtype).smallest_normal if eps is None else eps
    values = _ranges(x, block_size)
    if mapping == "ASYMMETRIC":
        scale, zero_point = values.asymmetric(low, high, eps)
        zero_point_dtype = zero_point_dtype or torch.int32
    else:
        steps = [(high - low) / 2] * 2 if mapping == "SYMMETRIC" else [-low or math.inf, high]
        scale, zero_point = values.symmetric(steps[0], steps[1], eps, int((low + high + 1) / 2))
    if keepdim:
        scale, zero_point = (part.reshape(_blocks(x, block_size)) for part in (scale, zero_point))
    return cast(scale, scale_dtype), cast(zero_point, zero_point_dtype)


def _ranges(x: Tensor, block_size: Sequence[int]) -> Range:
    """The range of each block. An axis that one block spans is dropped."""
    shape: list[int] = []
    within = []
    for size, block in zip(x.shape, block_size, strict=True):
        if block == 1 or block != size:
            shape.append(size // block)
        if block != 1:
            within.append(len(shape))
            shape.append(block)
    return Range.of(x if len(shape) == x.dim() else x.reshape(shape), within)


dialect.decline(
    "no target has float8",
    "choose_scale_float8",
    "quantize_affine_float8_non_decomposed",
    "dequantize_affine_float8_non_decomposed",
)
