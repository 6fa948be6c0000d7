"""`quantized_decomposed`: PT2E's operators, and those that ExecuTorch adds to them."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from quantport.pytorch.ops.canonical import ZeroPoint, along, cast, dequantize, is_known, quantize
from quantport.pytorch.ops.registry import Dialect, Form

dialect = Dialect("quantized_decomposed")

# Canonical in every overload.
dialect.enter(Form.WEIGHTS, "quantize_per_channel", "dequantize_per_channel")
dialect.enter(Form.DYNAMIC, "quantize_per_token", "dequantize_per_token")
dialect.enter(Form.FLOAT, "dequantize_per_channel_group")


@dialect.rewrite(Form.EITHER, "quantize_per_tensor")
def quantize_per_tensor(
    x: Tensor, scale: Any, zero_point: ZeroPoint, low: Any, high: Any, dtype: torch.dtype
) -> Tensor:
    codes = quantize(x, scale, zero_point, dtype, (low, high))
    if is_known(low) and is_known(high):
        return codes
    return codes.float().clamp(low.float().reshape(()), high.float().reshape(())).to(dtype)


@dialect.rewrite(Form.EITHER, "dequantize_per_tensor")
def dequantize_per_tensor(
    x: Tensor, scale: Any, zero_point: ZeroPoint, low: Any, high: Any, _: Any, dtype: Any
) -> Tensor:
    return cast(dequantize(x, scale, zero_point, (low, high)), dtype)


@dialect.rewrite(Form.FLOAT, "quantize_per_channel_group")
def quantize_per_channel_group(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: Any, _: int
) -> Tensor:
    return quantize(x, scales, zero_points, dtype, (low, high), _groups(x, scales))


@dialect.rewrite(Form.WEIGHTS, "fake_quant_per_channel")
def fake_quant_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int
) -> Tensor:
    types = (torch.int8, torch.uint8, torch.int16, torch.int32)
    dtype = next(t for t in types if torch.iinfo(t).min <= low and high <= torch.iinfo(t).max)
    zero_points, blocks = cast(zero_points, torch.int64), along(x, axis, scales)
    codes = quantize(x, scales, zero_points, dtype, (low, high), blocks)
    return dequantize(codes, scales, zero_points, (low, high), blocks)


dialect.enter(Form.FLOAT, "convert_element_type", rewrite=cast)


class Range(NamedTuple):
    """Values' ranges, with zero included. They give scales, and zero points as floats."""

    least: Tensor
    most: Tensor

    @classmethod
    def of(cls, x: Tensor, axes: list[int], keepdim: bool = False) -> "Range":
        return cls(x.amin(axes, keepdim).clamp(max=0), x.amax(axes, keepdim).clamp(min=0))

    def asymmetric(self, low: int, high: int, eps: float) -> tuple[Tensor, Tensor]:
        scale = ((self.most - self.least) / (high - low)).clamp(min=eps)
        return scale, (low - (self.least / scale).round()).clamp(low, high)

    def symmetric(self, below: float, above: float, eps: float, zero: int) -> tuple[Tensor, Tensor]:
        """`below` and `above` count the steps on either side of the zero point."""
        scale = torch.maximum(self.least / -below, self.most / above).clamp(min=eps)
        return scale, torch.full_like(scale, zero)


def _whole(x: Tensor) -> Range:
    return Range.of(cast(x, torch.float32).reshape(1, -1), [1])


def _widened(scale: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor]:
    return scale.double(), zero_point.long()


@dialect.rewrite(Form.DYNAMIC, "choose_qparams")
def choose_qparams(x: Tensor, low: int, high: int, eps: float, _: Any) -> tuple[Tensor, Tensor]:
    return _widened(*_whole(x).asymmetric(low, high, eps))


@dialect.rewrite(Form.DYNAMIC, "choose_qparams_symmetric")
def choose_qparams_symmetric(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    half, zero = (high - low) / 2, {torch.uint8: 2**7, torch.uint16: 2**15}.get(dtype, 0)
    return _widened(*_whole(x).symmetric(half, half, eps, zero))


@dialect.rewrite(Form.DYNAMIC, "choose_qparams_per_token")
def choose_qparams_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    high = torch.iinfo(dtype).max
    return Range.of(cast(x, torch.float32), [-1], True).symmetric(high, high, 1e-5 / high, 0)


@dialect.rewrite(
    Form.DYNAMIC, "choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"
)
def choose_qparams_per_token_asymmetric(x: Tensor, _: torch.dtype) -> tuple[Tensor, Tensor]:
    return _widened(*Range.of(x, [-1], True).asymmetric(-128, 127, torch.finfo(torch.float32).eps))


def _groups(matrix: Tensor, scales: Tensor) -> list[int]:
    return [matrix.shape[0], scales.numel() // matrix.shape[0]]


def dequantize_rows(
    matrix: Tensor, scales: Tensor, zero_points: ZeroPoint, low: Any = None, high: Any = None
) -> Tensor:
    """A matrix with one scale for each row, or for each group of a row."""
    return dequantize(matrix, scales, zero_points, (low, high), _groups(matrix, scales))


@dialect.rewrite(Form.STATIC, "embedding_byte")
def embedding(
    table: Tensor,
    scales: Tensor,
    zero_points: ZeroPoint,
    low: int,
    high: int,
    indices: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    rows = functional.embedding(indices, dequantize_rows(table, scales, zero_points, low, high))
    return cast(rows, dtype or scales.dtype)


def _packed_embedding(bits: int, shifts: tuple[int, ...], packed: Tensor, *rest: Any) -> Tensor:
    """Each byte holds one code at each of `shifts`, as an offset from the lowest code."""
    wide = packed.int()
    fields = torch.stack([wide // 2**shift % 2**bits for shift in shifts], -1)
    return embedding((fields.flatten(1) - 2 ** (bits - 1)).to(torch.int8), *rest)


dialect.enter(Form.STATIC, "embedding_4bit", rewrite=partial(_packed_embedding, 4, (4, 0)))
dialect.enter(Form.STATIC, "embedding_2bit", rewrite=partial(_packed_embedding, 2, (0, 2, 4, 6)))


@dialect.rewrite(Form.FLOAT, "mixed_mm")
def mixed_mm(x: Tensor, weight: Tensor, scales: Tensor, zero_points: ZeroPoint) -> Tensor:
    """The scales of this operator run along the axis that is summed."""
    return torch.mm(x, cast(dequantize_rows(weight, scales, zero_points), x.dtype))


@dialect.rewrite(Form.FLOAT, "mixed_linear")
def mixed_linear(
    x: Tensor, weight: Tensor, scales: Tensor, zero_points: ZeroPoint, dtype: Any
) -> Tensor:
    length, groups = weight.shape[1], _groups(weight, scales)[1]
    if short := -length % groups:  # the last group is shorter than the others
        x, weight = functional.pad(x, (0, short)), functional.pad(weight, (0, short))
    weight = cast(dequantize_rows(weight, scales, zero_points), x.dtype)
    return cast(functional.linear(x, weight), dtype)


@dialect.rewrite(Form.STATIC, "add")
def add(a: Tensor, scale: float, zero_point: int, low: int, high: int, *rest: Any) -> Tensor:
    x = dequantize(a, scale, zero_point, (low, high))
    if isinstance(rest[0], torch.dtype):  # the overload that adds a number
        _, y, scale, zero_point, low, high, dtype = rest
    else:
        b, b_scale, b_zero_point, b_low, b_high, scale, zero_point, low, high = rest
        y, dtype = dequantize(b, b_scale, b_zero_point, (b_low, b_high)), a.dtype
    return quantize(x + y, scale, zero_point, dtype, (low, high))


@dialect.rewrite(Form.STATIC, "add_relu")
def add_relu(*arguments: Any) -> Tensor:
    *rest, zero_point, low, high = arguments
    return add(*rest, zero_point, max(low, zero_point), high)
