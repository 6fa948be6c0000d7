"""Pointwise functions of a tensor that is not quantized. Of one that is, they are a `Curve`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from quantport import ir
from quantport.lowering import floats as f
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.functions import magnitude
from quantport.lowering.registry import rule
from quantport.lowering.values import Floats, Value

aten = torch.ops.aten


def _elu(x: ir.Expr, alpha: float, scale: float = 1, input_scale: float = 1) -> ir.Expr:
    return (x.maximum(0) + (f.exp(x.minimum(0) * input_scale) - 1) * alpha) * scale


def _gelu(x: ir.Expr, approximate: str) -> ir.Expr:
    if approximate == "tanh":
        return x * f.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * (f.erf(x * math.sqrt(0.5)) + 1) * 0.5


def _hardsigmoid(x: ir.Expr) -> ir.Expr:
    return (x + 3).maximum(0).minimum(6) / 6


def _softplus(x: ir.Expr, beta: float, threshold: float) -> ir.Expr:
    return f.where(f.positive(x * beta - threshold), x, f.softplus(x * beta) / beta)


def _differs(x: ir.Expr, y: Any) -> ir.Expr:
    return f.positive(magnitude(x - y))


# Each takes the operator's arguments, with an expression for each tensor.
FUNCTIONS: dict[Any, Callable[..., ir.Expr]] = {
    aten.abs.default: magnitude,
    aten.ceil.default: lambda x: 0 - f.floor(0 - x),
    aten.celu.default: lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    aten.cos.default: lambda x: f.sin(x, 0.25),
    aten.elu.default: _elu,
    aten.erf.default: f.erf,
    aten.exp.default: f.exp,
    aten.expm1.default: lambda x: f.exp(x) - 1,
    aten.floor.default: f.floor,
    aten.gelu.default: _gelu,
    aten.hardshrink.default: lambda x, limit: x * f.positive(magnitude(x) - limit),
    aten.hardsigmoid.default: _hardsigmoid,
    aten.hardswish.default: lambda x: x * _hardsigmoid(x),
    aten.leaky_relu.default: lambda x, slope: x.maximum(0) + x.minimum(0) * slope,
    aten.log.default: f.log,
    aten.log10.default: lambda x: f.log(x) * (1 / math.log(10)),
    aten.log1p.default: lambda x: f.log(x + 1),
    aten.log2.default: lambda x: f.log(x) * (1 / math.log(2)),
    aten.log_sigmoid.default: lambda x: 0 - f.softplus(0 - x),
    aten.mish.default: lambda x: x * f.tanh(f.softplus(x)),
    aten.neg.default: lambda x: x * -1,
    aten.pow.Tensor_Scalar: f.power,
    aten.reciprocal.default: lambda x: f.power(x, -1),
    aten.round.default: f.nearest,
    aten.rsqrt.default: f.rsqrt,
    aten.selu.default: lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    aten.sigmoid.default: f.sigmoid,
    aten.sign.default: f.sign,
    aten.silu.default: lambda x: x * f.sigmoid(x),
    aten.sin.default: f.sin,
    aten.softplus.default: _softplus,
    aten.softshrink.default: lambda x, limit: x - x.maximum(-limit).minimum(limit),
    aten.sqrt.default: f.sqrt,
    aten.square.default: lambda x: x * x,
    aten.tanh.default: f.tanh,
    aten.threshold.default: lambda x, limit, y: f.where(f.positive(x - limit), x, f.constant(y)),
    aten.trunc.default: f.truncate,
    aten.eq: lambda x, y: 1 - _differs(x, y),
    aten.ne: _differs,
    aten.gt: lambda x, y: f.positive(x - y),
    aten.le: lambda x, y: 1 - f.positive(x - y),
    aten.lt: lambda x, y: f.positive(0 - (x - y)),
    aten.ge: lambda x, y: 1 - f.positive(0 - (x - y)),
    aten.logical_not.default: lambda x: 1 - _differs(x, 0),
    aten.logical_and.default: lambda x, y: _differs(x, 0) * _differs(y, 0),
    aten.logical_or.default: lambda x, y: _differs(x, 0).maximum(_differs(y, 0)),
}


@rule(*FUNCTIONS)
def in_float(b: Builder, *arguments: Any) -> Value:
    target: Any = b.node.target
    function = FUNCTIONS.get(target) or FUNCTIONS[target.overloadpacket]
    operands = Operands()
    body = function(*(operands.read(x.floats()) if isinstance(x, Value) else x for x in arguments))
    return Floats(b, b.reshape(operands.map(b, body), b.shape))
