"""Pointwise operators: chains on one quantized tensor, integer arithmetic, and the other rules."""

from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from quantport.lowering import floats, integers, selection
from quantport.lowering.activations import COMPARISONS, FUNCTIONS, in_float
from quantport.lowering.arithmetic import add, clamp, divide, multiply
from quantport.lowering.tabulated import Tabulated
from quantport.lowering.values import Constant, Quantized, Value
from quantport.pytorch.nodes import operator_name
from quantport.pytorch.rules.builder import NodeBuilder, Rules, aten, numpy_dtype
from quantport.pytorch.rules.constants import tensor_of

# Pointwise, although PyTorch does not tag them so.
_UNTAGGED_NAMES = ("_to_copy", "floor_divide", "hardswish", "log_sigmoid", "prelu", "where")
_UNTAGGED = {getattr(aten, name) for name in _UNTAGGED_NAMES}
_WIDE = (torch.int32, torch.int64)
_INTEGERS = (*_WIDE, torch.int16, torch.int8, torch.uint8, torch.bool)
_DIVISIONS = ("floor_divide", "remainder")  # in the order of `divmod`


class _Chain(Tabulated):
    """Keeps the table as a tensor too, so that the next operator computes in the same type."""

    def __init__(self, b: NodeBuilder, source: Quantized, tensor: Tensor) -> None:
        super().__init__(b, source, tensor.double().numpy())
        self.tensor = tensor


def is_pointwise(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return False
    return torch.Tag.pointwise in tags or getattr(target, "overloadpacket", None) in _UNTAGGED


def without_rule(b: NodeBuilder, values: dict[fx.Node, Any]) -> Value | None:
    """A table takes a whole chain on narrow integers, so only wide ones try arithmetic first."""
    return _in_int32(b, values, _WIDE) or _tabulated(b, values) or _in_int32(b, values, _INTEGERS)


def _tabulated(b: NodeBuilder, values: dict[fx.Node, Any]) -> Tabulated | None:
    """Runs the call on every code, if it is pointwise in one quantized tensor and some scalars."""
    target: Any = b.node.target
    if not is_pointwise(target):
        return None
    sources: list[Quantized] = []
    points: dict[fx.Node, Tensor] = {}
    for node in b.node.all_input_nodes:
        value = values[node]
        if isinstance(value, Constant) and tensor_of(value).unique().numel() == 1:
            points[node] = tensor_of(value).flatten()[0]
        elif isinstance(value, _Chain):
            sources.append(value.source)
            points[node] = value.tensor
        elif not isinstance(value, Constant) and (codes := value.small_codes()):
            sources.append(codes)
            points[node] = torch.from_numpy(codes.qparams.all_values()).to(node.meta["val"].dtype)
        else:
            return None
    if len({(x.tensor, x.qparams) for x in sources}) != 1 or sources[0].shape != b.shape:
        return None
    args, kwargs = fx.map_arg((b.node.args, b.node.kwargs), points.__getitem__)
    kwargs = {name: x for name, x in kwargs.items() if name != "memory_format"}
    return _Chain(b, sources[0], target(*args, **kwargs))


def _in_int32(b: NodeBuilder, values: dict[fx.Node, Any], types: Container[Any]) -> Value | None:
    """Lowers the call to int32, if it is arithmetic on integers of these types alone."""
    dtypes = {_dtype(argument) for argument in b.node.args}
    is_aten = getattr(b.node.target, "namespace", None) == "aten"
    if not is_aten or b.node.kwargs or not all(dtype in types for dtype in dtypes):
        return None
    name = operator_name(b.node).removeprefix("bitwise_").removeprefix("logical_")
    given: Any = fx.map_arg(b.node.args, values.__getitem__)
    if name in integers.LOGIC and dtypes == {torch.bool}:
        body = integers.LOGIC[name]
    elif name in integers.ARITHMETIC and len(given) == 2:
        body = integers.ARITHMETIC[name]
    elif name in _DIVISIONS and isinstance(b.node.args[1], int) and (divisor := given[1]) > 0:
        body, given = lambda x: integers.divided(x, divisor)[_DIVISIONS.index(name)], given[:1]
    else:
        return None
    return integers.compute(b, body, given, numpy_dtype(b.node))


def _dtype(x: Any) -> torch.dtype | None:
    if isinstance(x, fx.Node):
        return getattr(x.meta["val"], "dtype", None)
    if isinstance(x, bool):
        return torch.bool
    return torch.int32 if isinstance(x, int) and abs(x) < 2**30 else None


RULES: Rules = {
    (aten.add.Tensor, aten.add.Scalar): add,
    (aten.sub.Tensor, aten.sub.Scalar): lambda b, x, y, alpha: add(b, x, y, -alpha),
    (aten.rsub.Tensor, aten.rsub.Scalar): lambda b, x, y, alpha: add(b, y, x, -alpha),
    (aten.mul.Tensor, aten.mul.Scalar): multiply,
    (aten.div.Tensor, aten.div.Scalar): divide,
    aten.lerp.Scalar: lambda b, x, y, weight: add(b, multiply(b, x, 1 - weight), y, weight),
    (aten.clamp.default, aten.clip.default, aten.hardtanh.default, aten.clamp_min.default): clamp,
    aten.clamp_max.default: lambda b, x, high: clamp(b, x, high=high),
    aten.relu.default: partial(clamp, low=0),
    aten.relu6.default: partial(clamp, low=0, high=6),
    aten.prelu.default: selection.prelu,
    (aten.where.self, aten.where.Scalar): selection.Where,
    (aten.where.ScalarOther, aten.where.ScalarSelf): selection.Where,
    (aten.masked_fill.Scalar, aten.masked_fill.Tensor): (
        lambda b, x, mask, fill: selection.Where(b, mask, fill, x)
    ),
    (aten.maximum.default, aten.max.other, aten.clamp_min.Tensor): selection.maximum,
    (aten.minimum.default, aten.min.other, aten.clamp_max.Tensor): selection.minimum,
    aten.clamp.Tensor: selection.clamp_by_tensors,
    aten._to_copy.default: lambda b, x, *_: b.cast(x),
    # These apply to a tensor that is not quantized. The functions have ATen's names.
    **{getattr(aten, name).default: partial(in_float, body=f) for name, f in FUNCTIONS.items()},
    **{getattr(aten, name): partial(in_float, body=f) for name, f in COMPARISONS.items()},
    aten.pow.Tensor_Scalar: partial(in_float, body=floats.power),
}
