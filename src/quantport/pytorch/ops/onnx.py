"""The canonical operators in ONNX, for any opset from 18 on.

Signed bytes reach `QuantizeLinear` and `DequantizeLinear` as unsigned ones, 128 higher. On x86
without VNNI, ONNX Runtime sums pairs of uint8 x int8 products in 16 bits, which saturate; its
uint8 x uint8 kernels are exact on every CPU.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnxscript import evaluator, ir
from torch.export import ExportedProgram

from quantport.pytorch.ops.canonical import CANONICAL
from quantport.pytorch.speed import quick_onnx_export

Value = Any  # of the graph being built
Parameter = Any  # a Python number, or a Value of any numeric type
Table = dict[Callable[..., Any], Callable[..., Any]]

FLOAT, INT8, UINT8, INT32 = (ir.DataType[name] for name in ("FLOAT", "INT8", "UINT8", "INT32"))
_SHIFT = 128
_WIDE_OPSET = 21  # brings 16-bit codes and blocked scales


def to_onnx(program: ExportedProgram, table: Table, opset: int, **options: Any) -> ir.Model:
    with quick_onnx_export():
        exported: Any = torch.onnx.export(
            program, custom_translation_table=table, opset_version=opset, verbose=False, **options
        )
    return exported.model


def quantize_per_tensor(x: Value, scale: float, zero_point: int, *storage: int) -> Value:
    """Here and below, `storage` is the schema's `quant_min`, `quant_max` and `dtype`."""
    *bounds, dtype = storage
    if not _is_native(dtype):
        return _quantize_by_arithmetic(x, scale, zero_point, *storage)
    x = _as(x, FLOAT)
    if _is_narrowed(*storage):  # clipping the reals keeps the pair together
        x = _op().Clip(x, *(_as((bound - zero_point) * scale, FLOAT) for bound in bounds))
    return _from_stored(_op().QuantizeLinear(x, *_parameters(scale, zero_point, dtype)), dtype)


def dequantize_per_tensor(
    codes: Value, scale: float, zero_point: int, *storage: int, out_dtype: int | None = None
) -> Value:
    return _result(_dequantize(codes, scale, zero_point, storage[-1]), out_dtype)


def quantize_per_channel(x: Value, scales: Value, zeros: Value, axis: int, *storage: int) -> Value:
    axis, dtype = axis % len(x.shape), storage[-1]
    if _is_native(dtype) and not _is_narrowed(*storage):
        parameters = _parameters(scales, zeros, dtype)
        return _from_stored(_op().QuantizeLinear(_as(x, FLOAT), *parameters, axis=axis), dtype)
    return _quantize_by_arithmetic(x, _along(scales, x, axis), _along(zeros, x, axis), *storage)


def dequantize_per_channel(
    codes: Value, scales: Value, zeros: Value, axis: int, *storage: int, out_dtype: Any = None
) -> Value:
    axis, dtype = axis % len(codes.shape), storage[-1]
    if zeros is not None and not _is_native(dtype):
        codes = _op().Sub(_as(codes, INT32), _along(_as(zeros, INT32), codes, axis))
        zeros, dtype = None, INT32
    return _result(_dequantize(codes, scales, zeros, dtype, axis=axis), out_dtype)


def quantize_per_token(x: Value, scales: Value, zeros: Value, *storage: int) -> Value:
    steps = _op().Add(_steps(x, scales), _as(zeros, FLOAT))
    return _saturate(_op().Round(steps), *storage)


def dequantize_per_token(codes: Value, scales: Value, zeros: Value, *rest: int) -> Value:
    *_, out_dtype = rest
    steps = _op().Sub(_as(codes, FLOAT), _as(zeros, FLOAT))
    return _result(_op().Mul(steps, _as(scales, FLOAT)), out_dtype)


def dequantize_per_channel_group(codes: Value, scales: Value, zeros: Value, *rest: int) -> Value:
    low, high, dtype, group_size, out_dtype = rest
    op, shape = _op(), list(codes.shape)
    size = min(group_size, shape[-1])
    blocked = op.version >= _WIDE_OPSET and dtype != INT32
    layout = [*shape[:-1], -1] if blocked else [-1]
    scales = op.Reshape(scales, layout)
    zeros = None if zeros is None else op.Reshape(zeros, layout)
    if blocked:
        y = _dequantize(codes, scales, zeros, dtype, axis=len(shape) - 1, block_size=size)
    else:
        groups = op.Reshape(codes, [-1, size])
        groups.shape = ir.Shape([None, size])
        y = op.Reshape(dequantize_per_channel(groups, scales, zeros, 0, low, high, dtype), shape)
    return _result(y, out_dtype)


def _op() -> Any:
    """The opset of the export that is running."""
    recorder: Any = evaluator.default()
    return recorder.opset


def _is_native(dtype: int) -> bool:
    """Whether the opset has codes of this type, with a zero point."""
    size = ir.DataType(dtype).itemsize
    return size == 1 or (size == 2 and _op().version >= _WIDE_OPSET)


def _is_narrowed(low: int, high: int, dtype: int) -> bool:
    return (low, high) != (ir.DataType(dtype).min, ir.DataType(dtype).max)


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


def _steps(x: Value, scale: Parameter) -> Value:
    return _op().Mul(_as(x, FLOAT), _op().Reciprocal(_as(scale, FLOAT)))


def _quantize_by_arithmetic(x: Value, scale: Parameter, zero: Parameter, *storage: int) -> Value:
    return _saturate(_op().Add(_op().Round(_steps(x, scale)), _as(zero, FLOAT)), *storage)


def _saturate(steps: Value, low: int, high: int, dtype: int) -> Value:
    largest = min(high, 2**31 - 128)  # the largest int32 that is exact as a float32
    return _op().Cast(_op().Clip(steps, _as(low, FLOAT), _as(largest, FLOAT)), to=dtype)


# Each canonical operator is translated by the function of its name.
TRANSLATIONS: Table = {op: globals()[op.overloadpacket.__name__] for op in CANONICAL}
