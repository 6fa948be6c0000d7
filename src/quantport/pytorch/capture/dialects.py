"""Reduces every dialect of quantized operators to the canonical ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from quantport.errors import QuantportError
from quantport.pytorch.nodes import arguments, layer_name
from quantport.pytorch.ops import CANONICAL, NAMESPACES, find_operator
from quantport.pytorch.ops.canonical import cast, dequantize
from quantport.pytorch.ops.tracing import CallReplacer

aten = torch.ops.aten


def is_canonical(program: ExportedProgram) -> bool:
    return not any(map(_rewrite_of, program.graph.nodes))


def in_canonical_operators(program: ExportedProgram) -> fx.GraphModule:
    """A module that computes what the functional `program` does, and exports as canonical."""
    replacer = CallReplacer(program.module(check_guards=False))
    for node in replacer.module.graph.nodes:
        if rewrite := _rewrite_of(node):
            replacer.replace(node, rewrite, arguments(node))
    return replacer.finish()


def _rewrite_of(node: Any) -> Callable[..., Any] | None:
    if str(node.target) == "dim_order_ops._to_dim_order_copy.default":  # Arm's quantizer's cast
        return lambda x, dtype, *_: cast(x, dtype)
    if getattr(node.target, "namespace", None) not in NAMESPACES or node.target in CANONICAL:
        return _int8_rewrite_of(node)
    name = node.target.name()
    operator = find_operator(name)
    if operator and operator.rewrite:
        return operator.rewrite
    raise QuantportError(
        f"layer {layer_name(node)!r}: {name} is not supported"
        f"{f', since {operator.reason}' if operator else ''}. Quantize the model another way; "
        "`quantport ops` lists the operators that are."
    )


def _int8_rewrite_of(node: Any) -> Callable[..., Tensor] | None:
    """torchao's `Int8Tensor` exports as ATen on bare integers, and scales the result."""
    if node.target is aten._int_mm.default:
        return lambda a, b: (dequantize(a, 1.0) @ dequantize(b, 1.0)).to(torch.int32)
    if node.target is aten._to_copy.default and node.args[0].target is aten.t.default:
        source, result = node.args[0].meta["val"].dtype, node.meta["val"].dtype
        if source == torch.int8 and result.is_floating_point:
            return lambda weight, *_: cast(dequantize(weight.contiguous(), 1.0), result)
    return None
