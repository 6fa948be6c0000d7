"""`torchao`: quantization by blocks of any shape, which `quantize_` models export as."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantport.ops.canonical import ZeroPoint, cast, dequantize, quantize
from quantport.ops.registry import Dialect, Form

dialect = Dialect("torchao")


def _blocks(x: Tensor, block_size: Sequence[int]) -> list[int]:
    return [size // block for size, block in zip(x.shape, block_size, strict=True)]


@dialect.rewrite(Form.EITHER, "quantize_affine")
def quantize_affine(
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: ZeroPoint,
    dtype: torch.dtype,
    low: int | None,
    high: int | None,
) -> Tensor:
    return quantize(x, scale, zero_point, dtype, (low, high), _blocks(x, block_size))


@dialect.rewrite(Form.EITHER, "dequantize_affine")
def dequantize_affine(
    x: Tensor,
    block_size: Sequence[int],
    scale: Tensor,
    zero_point: ZeroPoint,
    _: torch.dtype,
    low: int | None,
    high: int | None,
    dtype: torch.dtype,
) -> Tensor:
    return cast(dequantize(x, scale, zero_point, (low, high), _blocks(x, block_size)), dtype)


@dialect.rewrite(Form.DYNAMIC, "choose_qparams_affine")
def choose_qparams_affine(*arguments: Any) -> tuple[Tensor, Tensor]:
    return torch.ops.torchao.choose_qparams_affine.default.decompose(*arguments)


dialect.decline(
    "no target has float8",
    "choose_scale_float8",
    "quantize_affine_float8_non_decomposed",
    "dequantize_affine_float8_non_decomposed",
)
