"""The canonical operators in ONNX, for any opset from 18 on.

Signed bytes reach `QuantizeLinear` and `DequantizeLinear` as unsigned ones, 128 higher. On x86
without VNNI, ONNX Runtime sums pairs of uint8 x int8 products in 16 bits, which saturate; its
uint8 x uint8 kernels are exact on every CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnxscript import evaluator, ir

from quantport.pytorch.compat import decomposed

Value = Any  # of the graph being built
Parameter = Any  # a Python number, or a Value of any numeric type

FLOAT, INT8, UINT8, INT32 = (ir.DataType[name] for name in ("FLOAT", "INT8", "UINT8", "INT32"))
_SHIFT = 128
_WIDE_OPSET = 21  # brings 16-bit codes and blocked scales


def quantize_per_tensor(
    x: Value, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: int
) -> Value:
    if not _is_native(dtype):
        return _quantize_by_arithmetic(x, scale, zero_point, quant_min, quant_max, dtype)
    x = _as(x, FLOAT)
    if _is_narrowed(quant_min, quant_max, dtype):  # clipping the reals keeps the pair together
        limits = ((limit - zero_point) * scale for limit in (quant_min, quant_max))
        x = _op().Clip(x, *(_as(limit, FLOAT) for limit in limits))
    return _from_stored(_op().QuantizeLinear(x, *_parameters(scale, zero_point, dtype)), dtype)


def dequantize_per_tensor(
    codes: Value,
    scale: float,
    zero_point: int,
    quant_min: int,
    quant_max: int,
    dtype: int,
    out_dtype: int | None = None,
) -> Value:
    return _result(_dequantize(codes, scale, zero_point, dtype), out_dtype)


def quantize_per_channel(
    x: Value,
    scales: Value,
    zero_points: Value,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: int,
) -> Value:
    op, axis = _op(), axis % len(x.shape)
    if _is_native(dtype) and not _is_narrowed(quant_min, quant_max, dtype):
        parameters = _parameters(scales, zero_points, dtype)
        return _from_stored(op.QuantizeLinear(_as(x, FLOAT), *parameters, axis=axis), dtype)
    spread = [_along(parameter, x, axis) for parameter in (scales, zero_points)]
    return _quantize_by_arithmetic(x, spread[0], spread[1], quant_min, quant_max, dtype)


def dequantize_per_channel(
    codes: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    quant_min: int,
    quant_max: int,
    dtype: int,
    out_dtype: int | None = None,
) -> Value:
    op, axis = _op(), axis % len(codes.shape)
    if zero_points is not None and not _is_native(dtype):
        codes = op.Sub(_as(codes, INT32), _along(_as(zero_points, INT32), codes, axis))
        zero_points, dtype = None, INT32
    return _result(_dequantize(codes, scales, zero_points, dtype, axis=axis), out_dtype)


def quantize_per_token(
    x: Value, scales: Value, zero_points: Value, quant_min: int, quant_max: int, dtype: int
) -> Value:
    op = _op()
    steps = op.Add(op.Mul(_as(x, FLOAT), _inverse(scales)), _as(zero_points, FLOAT))
    return _saturate(op.Round(steps), quant_min, quant_max, dtype)


def dequantize_per_token(
    codes: Value,
    scales: Value,
    zero_points: Value,
    quant_min: int,
    quant_max: int,
    dtype: int,
    output_dtype: int | None = None,
) -> Value:
    steps = _op().Sub(_as(codes, FLOAT), _as(zero_points, FLOAT))
    return _result(_op().Mul(steps, _as(scales, FLOAT)), output_dtype)


def dequantize_per_channel_group(
    codes: Value,
    scales: Value,
    zero_points: Value | None,
    quant_min: int,
    quant_max: int,
    dtype: int,
    group_size: int = 128,
    output_dtype: int | None = None,
) -> Value:
    op, shape = _op(), list(codes.shape)
    size = min(group_size, shape[-1])
    blocked = op.version >= _WIDE_OPSET and dtype != INT32
    layout = [*shape[:-1], -1] if blocked else [-1]
    scales = op.Reshape(scales, layout)
    zero_points = None if zero_points is None else op.Reshape(zero_points, layout)
    if blocked:
        y = _dequantize(codes, scales, zero_points, dtype, axis=len(shape) - 1, block_size=size)
    else:
        groups = op.Reshape(codes, [-1, size])
        groups.shape = ir.Shape([None, size])
        y = dequantize_per_channel(groups, scales, zero_points, 0, quant_min, quant_max, dtype)
        y = op.Reshape(y, shape)
    return _result(y, output_dtype)


def _op() -> Any:
    """The opset of the export that is running."""
    recorder: Any = evaluator.default()
    return recorder.opset


def _is_native(dtype: int) -> bool:
    """Whether the opset has codes of this type, with a zero point."""
    size = ir.DataType(dtype).itemsize
    return size == 1 or (size == 2 and _op().version >= _WIDE_OPSET)


def _is_narrowed(quant_min: int, quant_max: int, dtype: int) -> bool:
    return (quant_min, quant_max) != (ir.DataType(dtype).min, ir.DataType(dtype).max)


def _as(x: Parameter, dtype: int) -> Value:
    if isinstance(x, int | float):
        return _op().Constant(value=ir.tensor(np.array(x, ir.DataType(dtype).numpy())))
    return x if x.dtype == dtype else _op().Cast(x, to=dtype)


def _along(parameter: Value, x: Value, axis: int) -> Value:
    """`parameter`, shaped to broadcast along one axis of `x`."""
    return _op().Reshape(parameter, [-1] + [1] * (len(x.shape) - 1 - axis))


def _result(y: Value, dtype: int | None) -> Value:
    return y if dtype in (None, -1, FLOAT) else _op().Cast(y, to=dtype)


def _shifted(x: Parameter, offset: int, dtype: int) -> Value:
    if isinstance(x, int):
        return _as(x + offset, dtype)
    return _op().Cast(_op().Add(_as(x, INT32), _as(offset, INT32)), to=dtype)


def _to_stored(x: Parameter, dtype: int) -> Value:
    if dtype != INT8:
        return _as(x, dtype)
    known = getattr(x, "meta", {}).get("unsigned")
    return _shifted(x, _SHIFT, UINT8) if known is None else known


def _from_stored(stored: Value, dtype: int) -> Value:
    if dtype != INT8:
        return stored
    codes = _shifted(stored, -_SHIFT, INT8)
    codes.meta["unsigned"] = stored  # a dequantize that follows reads this, and the shift is dead
    return codes


def _parameters(scale: Parameter, zero_point: Parameter | None, dtype: int) -> list[Value]:
    op, scale = _op(), _as(scale, FLOAT)
    if zero_point is None:
        zero_point = op.Expand(_as(0, INT32), op.Shape(scale))
    return [scale, _to_stored(zero_point, dtype)]


def _dequantize(
    codes: Value, scale: Parameter, zero_point: Parameter | None, dtype: int, **layout: int
) -> Value:
    op = _op()
    if _is_native(dtype):
        parameters = _parameters(scale, zero_point, dtype)
        return op.DequantizeLinear(_to_stored(codes, dtype), *parameters, **layout)
    steps = _as(codes, INT32)
    if isinstance(zero_point, int) and zero_point:
        steps = op.Sub(steps, _as(zero_point, INT32))
    return op.DequantizeLinear(steps, _as(scale, FLOAT), **layout)


def _inverse(scale: Parameter) -> Value:
    return _op().Reciprocal(_as(scale, FLOAT))


def _quantize_by_arithmetic(
    x: Value, scale: Parameter, zero_point: Parameter, quant_min: int, quant_max: int, dtype: int
) -> Value:
    op = _op()
    steps = op.Round(op.Mul(_as(x, FLOAT), _inverse(scale)))
    return _saturate(op.Add(steps, _as(zero_point, FLOAT)), quant_min, quant_max, dtype)


def _saturate(steps: Value, quant_min: int, quant_max: int, dtype: int) -> Value:
    largest = min(quant_max, 2**31 - 128)  # the largest int32 that is exact as a float32
    return _op().Cast(_op().Clip(steps, _as(quant_min, FLOAT), _as(largest, FLOAT)), to=dtype)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(decomposed, function.__name__).default: function
    for function in (
        quantize_per_tensor,
        dequantize_per_tensor,
        quantize_per_channel,
        dequantize_per_channel,
        quantize_per_token,
        dequantize_per_token,
        dequantize_per_channel_group,
    )
}
