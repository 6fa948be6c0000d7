"""Quantize and dequantize: where a value gets its quantization parameters."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quantport.lowering.dynamic import dequantize_per_token, quantize_per_token
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Constant, Quantized, Value
from quantport.pytorch.compat import decomposed
from quantport.pytorch.rules.builder import NodeBuilder, Rules
from quantport.pytorch.rules.constants import tensor_of


def _numbers(b: NodeBuilder, parameters: Sequence[Any]) -> list[Any]:
    if any(isinstance(x, Value) and not isinstance(x, Constant) for x in parameters):
        raise b.refusal("its scale is computed at run time", "Use static quantization")
    return [tensor_of(x).item() if isinstance(x, Constant) else x for x in parameters]


def _scaled(b: NodeBuilder, integers: QParams, scale: float, zero_point: int) -> QParams:
    """The parameters under which plain `integers` stand for real numbers."""
    if not 0 < scale < math.inf:
        raise b.refusal(f"its scale is {scale}", "Calibrate the model on finite data")
    return replace(integers, scale=scale, zero_point=integers.zero_point + zero_point)


def _quantize(b: NodeBuilder, x: Value, *parameters: Any) -> Value:
    scale, zero_point, low, high, *_ = _numbers(b, parameters)
    integers = QParams.spanning(low, high)
    return Quantized(b, x.quantize(_scaled(b, integers, scale, zero_point)), integers)


def _dequantize(b: NodeBuilder, x: Value, *parameters: Any) -> Value:
    scale, zero_point, low, high, *_ = _numbers(b, parameters)
    known = x.exact()
    integers = known.qparams if known and known.qparams.scale == 1 else QParams.spanning(low, high)
    # Converting these codes again is work done for the layer that reads them.
    reader = next((user for user in b.node.users if user.op == "call_function"), b.node)
    qparams = _scaled(b, integers, scale, zero_point)
    return Quantized(NodeBuilder.of(b.graph, reader), x.quantize(integers), qparams)


RULES: Rules = {
    decomposed.quantize_per_tensor: _quantize,
    decomposed.dequantize_per_tensor: _dequantize,
    decomposed.quantize_per_token.default: lambda *given: quantize_per_token(*given[:6]),
    decomposed.dequantize_per_token.default: lambda *given: dequantize_per_token(*given[:6]),
}
