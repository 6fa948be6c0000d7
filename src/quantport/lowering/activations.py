"""Pointwise functions of a tensor that is not quantized. For one that is, see `Tabulated`."""

import math
from typing import Any

from quantport import ir
from quantport.ir.builder import Body
from quantport.lowering import floats as f
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.functions import magnitude
from quantport.lowering.values import Floats, Value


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


# Each takes an expression for each tensor, and then the function's constants.
FUNCTIONS: dict[str, Body] = {
    "abs": magnitude,
    "ceil": lambda x: 0 - f.floor(0 - x),
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "cos": lambda x: f.sin(x, 0.25),
    "elu": _elu,
    "erf": f.erf,
    "exp": f.exp,
    "expm1": lambda x: f.exp(x) - 1,
    "floor": f.floor,
    "gelu": _gelu,
    "hardshrink": lambda x, limit: x * f.positive(magnitude(x) - limit),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "leaky_relu": lambda x, slope: x.maximum(0) + x.minimum(0) * slope,
    "log": f.log,
    "log10": lambda x: f.log(x) * (1 / math.log(10)),
    "log1p": lambda x: f.log(x + 1),
    "log2": lambda x: f.log(x) * (1 / math.log(2)),
    "log_sigmoid": lambda x: 0 - f.softplus(0 - x),
    "mish": lambda x: x * f.tanh(f.softplus(x)),
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: f.power(x, -1),
    "round": f.nearest,
    "rsqrt": f.rsqrt,
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "sigmoid": f.sigmoid,
    "sign": f.sign,
    "silu": lambda x: x * f.sigmoid(x),
    "sin": f.sin,
    "softplus": _softplus,
    "softshrink": lambda x, limit: x - x.maximum(-limit).minimum(limit),
    "sqrt": f.sqrt,
    "square": lambda x: x * x,
    "tanh": f.tanh,
    "threshold": lambda x, limit, y: f.where(f.positive(x - limit), x, f.constant(y)),
    "trunc": f.truncate,
    "logical_not": lambda x: 1 - f.nonzero(x - 0),
    "logical_and": lambda x, y: f.nonzero(x - 0) * f.nonzero(y - 0),
    "logical_or": lambda x, y: f.nonzero(x - 0).maximum(f.nonzero(y - 0)),
}
COMPARISONS: dict[str, Body] = {
    "eq": lambda x, y: 1 - f.nonzero(x - y),
    "ne": lambda x, y: f.nonzero(x - y),
    "gt": lambda x, y: f.positive(x - y),
    "le": lambda x, y: 1 - f.positive(x - y),
    "lt": lambda x, y: f.positive(0 - (x - y)),
    "ge": lambda x, y: 1 - f.positive(0 - (x - y)),
}


def in_float(b: LayerBuilder, *arguments: Any, body: Body) -> Value:
    operands = ir.Operands()
    result = body(*(operands.read(x.floats()) if isinstance(x, Value) else x for x in arguments))
    return Floats(b, b.result(operands.map(b, result)))
