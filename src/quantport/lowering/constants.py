"""Evaluates the calls whose inputs are all constant."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from quantport.lowering.builder import Builder
from quantport.lowering.registry import REARRANGING
from quantport.lowering.values import Constant, Encoding, Value
from quantport.pytorch.capture import arguments
from quantport.pytorch.compat import pytree

decomposed = torch.ops.quantized_decomposed
DEQUANTIZERS = (
    decomposed.dequantize_per_tensor,
    decomposed.dequantize_per_channel,
    decomposed.dequantize_per_channel_group,
)


def is_constant(b: Builder, values: dict[fx.Node, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded in getattr(b.node.target, "tags", ()):
        return False
    inputs = pytree.tree_leaves([values[node] for node in b.node.all_input_nodes])
    return all(isinstance(x, Constant) or not isinstance(x, Value) for x in inputs)


def fold(b: Builder, values: dict[fx.Node, Any]) -> Any:
    """The call's results. A quantized constant keeps its integers and scales for later rules."""
    target: Any = b.node.target

    def call(part: Callable[[Constant], Any]) -> Any:
        inputs = fx.map_arg((b.node.args, b.node.kwargs), values.__getitem__)
        args, kwargs = pytree.tree_map_only(Constant, part, inputs)
        return target(*args, **kwargs)

    data = call(lambda x: x.data)
    if getattr(target, "overloadpacket", None) in DEQUANTIZERS:
        return Constant(b, data, _encoding(b, values))
    if target in REARRANGING and all(values[node].encoding for node in b.node.all_input_nodes):
        steps = call(lambda x: x.encoding and x.encoding.steps.contiguous())
        scale = call(lambda x: x.encoding and x.encoding.scale.contiguous())
        return pytree.tree_map(
            lambda x, *parts: Constant(b, x, Encoding(*parts)), data, steps, scale
        )
    return pytree.tree_map_only(torch.Tensor, lambda x: Constant(b, x), data)


def _encoding(b: Builder, values: dict[fx.Node, Any]) -> Encoding:
    codes, scale, zero_point, axis, *_ = fx.map_arg(arguments(b.node), lambda n: values[n].data)
    scale = torch.as_tensor(scale, dtype=torch.float64)
    zero_point = torch.as_tensor(0 if zero_point is None else zero_point)

    def spread(parameter: torch.Tensor) -> torch.Tensor:
        if parameter.dim() == 2:  # one for each group of a row
            return parameter.repeat_interleave(codes.shape[-1] // parameter.shape[1], dim=1)
        shape = [1] * codes.dim()
        if parameter.numel() > 1:
            shape[axis] = -1
        return parameter.reshape(shape).expand(codes.shape)

    return Encoding(codes.int() - spread(zero_point.int()), spread(scale))
