"""Constant folding: PyTorch evaluates the calls whose inputs are all constant."""

from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from quantport.lowering.values import Constant, QuantizedArray, Value
from quantport.pytorch.compat import decomposed, pytree
from quantport.pytorch.nodes import arguments, is_random
from quantport.pytorch.rules.builder import NodeBuilder

_DEQUANTIZERS = (
    decomposed.dequantize_per_tensor,
    decomposed.dequantize_per_channel,
    decomposed.dequantize_per_channel_group,
)


class TensorConstant(Constant):
    """Keeps the tensor for further folding, since NumPy lacks types such as bfloat16."""

    def __init__(
        self, b: NodeBuilder, tensor: Tensor, quantized: QuantizedArray | None = None
    ) -> None:
        self.b, self.tensor, self.quantized, self.shape = b, tensor, quantized, tuple(tensor.shape)

    @cached_property
    def data(self) -> np.ndarray:  # type: ignore[override]
        x = self.tensor
        return (x if x.dtype == torch.float32 else x.double()).numpy(force=True)


def tensor_of(x: Constant) -> Tensor:
    return x.tensor if isinstance(x, TensorConstant) else torch.from_numpy(x.data)


def is_constant(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    inputs = (values[operand] for operand in node.all_input_nodes)
    is_known = all(isinstance(x, Constant) or not isinstance(x, Value) for x in inputs)
    return is_known and not is_random(node)


def fold(b: NodeBuilder, values: dict[fx.Node, Any], rearranging: Container[Any]) -> Any:
    """The call's results. A quantized constant keeps its integers through `rearranging` calls."""
    target: Any = b.node.target

    def given(nodes: Any, part: Callable[[Any], Tensor]) -> Any:
        return fx.map_arg(nodes, lambda n: part(x) if isinstance(x := values[n], Constant) else x)

    def call(part: Callable[[Any], Tensor]) -> Any:
        args, kwargs = given((b.node.args, b.node.kwargs), part)
        return target(*args, **kwargs)

    def quantized(tensor: Tensor, steps: Tensor, scale: Tensor) -> Constant:
        return TensorConstant(b, tensor, QuantizedArray(steps.numpy(), scale.numpy()))

    results = call(tensor_of)
    if getattr(target, "overloadpacket", None) in _DEQUANTIZERS:
        codes, scale, zero_point, axis, *_ = given(arguments(b.node), tensor_of)
        scale = torch.as_tensor(scale, dtype=torch.float64).numpy()
        zero_point = torch.as_tensor(0 if zero_point is None else zero_point).int().numpy()
        integers = QuantizedArray.of(codes.int().numpy(), scale, zero_point, axis)
        return TensorConstant(b, results, integers)
    if target in rearranging and all(values[node].quantized for node in b.node.all_input_nodes):
        steps = call(lambda x: torch.from_numpy(x.quantized.steps.copy()))
        scales = call(lambda x: torch.from_numpy(x.quantized.scale.copy()))
        return pytree.tree_map(quantized, results, steps, scales)
    return pytree.tree_map_only(Tensor, lambda x: TensorConstant(b, x), results)
