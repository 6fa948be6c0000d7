"""Arm's serializer, behind calls that name their own results."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tosa_serializer as ts

from quantport import ir

INT48, BOOL = np.dtype(np.int64), np.dtype(np.bool_)
TYPES = {
    ir.INT8: ts.DType.INT8,
    ir.UINT8: ts.DType.INT8,  # TOSA's integers have no sign until an operator gives them one
    ir.INT16: ts.DType.INT16,
    ir.INT32: ts.DType.INT32,
    ir.FLOAT32: ts.DType.FP32,
    INT48: ts.DType.INT48,
    BOOL: ts.DType.BOOL,
}
PROPAGATE_NAN = ts.NanPropagationMode.PROPAGATE


class TosaTensor(NamedTuple):
    name: str
    shape: ir.Shape
    dtype: np.dtype


def signless(array: np.ndarray) -> np.ndarray:
    array = np.ascontiguousarray(array)
    return array.view(ir.INT8) if array.dtype == ir.UINT8 else array


class TosaWriter:
    """Writes one TOSA graph. Scalars become vectors of one element, which more operators accept."""

    def __init__(self) -> None:
        self.serializer = ts.TosaSerializer(
            targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
        )
        self.block = self.serializer.currRegion.currBasicBlock
        self.layer = ""  # the user's layer that new tensors belong to
        self.layers: dict[str, str] = {}  # by tensor name
        self.constants: dict[Any, TosaTensor] = {}
        self.constant_bytes = Counter[str]()  # by the first layer that needs them

    def tensor(self, shape: Sequence[int], dtype: np.dtype) -> TosaTensor:
        value = TosaTensor(f"t{len(self.layers)}", tuple(shape) or (1,), dtype)
        self.block.addTensor(value.name, value.shape, TYPES[dtype])
        self.layers[value.name] = self.layer
        return value

    def constant(self, data: np.ndarray) -> TosaTensor:
        return self._constant(signless(data), TYPES[data.dtype])._replace(dtype=data.dtype)

    def scalar(self, value: float, dtype: np.dtype, rank: int = 1) -> TosaTensor:
        return self.constant(np.full((1,) * rank, value, dtype))

    def sizes(self, sizes: Sequence[int]) -> TosaTensor:
        return self._constant(np.array(sizes, np.int64), ts.DType.SHAPE)

    def _constant(self, data: np.ndarray, dtype: Any) -> TosaTensor:
        key = (dtype, data.shape, data.tobytes())
        if key not in self.constants:
            self.constants[key] = TosaTensor(f"c{len(self.constants)}", data.shape, data.dtype)
            self.serializer.addConst(data.shape, dtype, data, self.constants[key].name)
            self.constant_bytes[self.layer] += data.nbytes if dtype != ts.DType.SHAPE else 0
        return self.constants[key]

    def op(
        self,
        name: str,
        inputs: Sequence[TosaTensor],
        shape: Sequence[int],
        dtype: np.dtype,
        *attributes: Any,
    ) -> TosaTensor:
        """`inputs` and `attributes` are in the order of the specification."""
        op, attribute = getattr(ts.Op, name), ts.TosaSerializerAttribute()
        attribute.setAttribute(op, *attributes)
        result = self.tensor(shape, dtype)
        self.block.addOperator(op, [x.name for x in inputs], [result.name], attribute)
        return result

    def elementwise(self, name: str, a: TosaTensor, b: TosaTensor, *attributes: Any) -> TosaTensor:
        return self.op(name, [a, b], np.broadcast_shapes(a.shape, b.shape), a.dtype, *attributes)

    def reshape(self, x: TosaTensor, shape: Sequence[int]) -> TosaTensor:
        shape = tuple(shape) or (1,)
        return x if x.shape == shape else self.op("RESHAPE", [x, self.sizes(shape)], shape, x.dtype)

    def clamp(self, x: TosaTensor, low: int, high: int) -> TosaTensor:
        least, most = ir.limits(x.dtype)
        if (low, high) != (least, most) and x.dtype != ir.INT32:
            ends = (list(x.dtype.type(end).tobytes()) for end in (low, high))
            return self.op("CLAMP", [x], x.shape, x.dtype, *ends, PROPAGATE_NAN)
        for name, end, limit in ("MAXIMUM", low, least), ("MINIMUM", high, most):
            if end != limit:
                bound = self.scalar(end, x.dtype, len(x.shape))
                x = self.elementwise(name, x, bound, PROPAGATE_NAN)
        return x

    def rescale(self, x: TosaTensor, rescale: ir.Rescale, zero_point: int = 0) -> TosaTensor:
        wide = x.dtype == INT48
        same_codes = (x.dtype, zero_point) == (rescale.dtype, rescale.zero_point)
        if not (same_codes and np.all(rescale.factor == 1)):
            inputs = [
                x,
                self.constant(rescale.multiplier.astype(ir.INT16 if wide else ir.INT32)),
                self.constant(rescale.shift.astype(ir.INT8)),
                self.scalar(zero_point, x.dtype),
                self.scalar(rescale.zero_point, rescale.dtype),
            ]
            scaling = not wide, ts.RoundingMode.SINGLE_ROUND, rescale.multiplier.size > 1
            unsigned = x.dtype == ir.UINT8, rescale.dtype == ir.UINT8
            x = self.op("RESCALE", inputs, x.shape, rescale.dtype, *scaling, *unsigned)
        return self.clamp(x, rescale.low, rescale.high)
