"""The observers of `8da4w`: activations scaled token by token at run time, weights in groups.

torchao has no conversion for either, so each writes its own nodes in `convert`.
"""

from operator import getitem

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from quantport.pytorch.compat import decomposed
from quantport.pytorch.nodes import first_operand
from quantport.pytorch.quantization.graphs import unused_name
from quantport.pytorch.quantization.observers import Observer, WeightObserver
from quantport.pytorch.quantization.schemes import TOKENS, CodeFormat

_SMALLEST_GROUP = 8  # below it, a float32 scale would outweigh its 4-bit weights


def fitting_group_size(features: int, wanted: int) -> int:
    """The largest size up to `wanted` that divides the row, or else the whole row."""
    sizes = range(min(wanted, features), min(wanted, _SMALLEST_GROUP) - 1, -1)
    return next((size for size in sizes if features % size == 0), features)


class TokenObserver(Observer):
    def __init__(self, layer: str, training: bool) -> None:
        super().__init__(TOKENS, layer)
        self.simulates = training

    def forward(self, x: Tensor) -> Tensor:
        if not self.simulates:
            return x
        parameters = decomposed.choose_qparams_per_token_asymmetric(x.detach(), self.dtype)
        grid = *parameters, self.quant_min, self.quant_max, self.dtype
        codes = decomposed.quantize_per_token(x.detach(), *grid)
        return _straight_through(x, decomposed.dequantize_per_token(codes, *grid, x.dtype))

    def calculate_qparams(self, **_: object) -> tuple[Tensor, Tensor]:
        raise TypeError("a token's parameters exist only at run time")

    def convert(self, model: GraphModule, node: Node) -> None:
        x, call = first_operand(node), model.graph.call_function
        with model.graph.inserting_before(node):
            chosen = call(decomposed.choose_qparams_per_token_asymmetric.default, (x, self.dtype))
            scales, zero_points = (call(getitem, (chosen, index)) for index in (0, 1))
            grid = scales, zero_points, self.quant_min, self.quant_max, self.dtype
            codes = call(decomposed.quantize_per_token.default, (x, *grid))
            result = call(decomposed.dequantize_per_token.default, (codes, *grid, torch.float32))
        _replace(node, result)


class GroupObserver(WeightObserver):
    """Treats each group of a linear layer's weights as a channel."""

    def __init__(self, grid: CodeFormat, layer: str, size: int, training: bool) -> None:
        super().__init__(grid, layer, axis=0)
        self.size, self.simulates = size, training

    def forward(self, x: Tensor) -> Tensor:
        super().forward(x.reshape(-1, self.size))
        self.rows = len(x)
        if not self.simulates:
            return x
        codes, scales = self._quantized()
        return _straight_through(x, (codes * scales).view_as(x))

    def convert(self, model: GraphModule, node: Node) -> None:
        codes, scales = (part.reshape(self.rows, -1) for part in self._quantized())
        with model.graph.inserting_before(node):
            operands = []
            for role, value in (("codes", codes), ("scales", scales)):
                name = unused_name(model, f"{first_operand(node).name}_{role}")
                model.register_buffer(name, value)
                operands.append(model.graph.get_attr(name))
            grid = self.quant_min, self.quant_max, self.dtype, self.size, torch.float32
            target = decomposed.dequantize_per_channel_group.default
            result = model.graph.call_function(target, (*operands, None, *grid))
        _replace(node, result)

    def _quantized(self) -> tuple[Tensor, Tensor]:
        scales = self.calculate_qparams()[0][:, None]
        codes = (self._rows() / scales).round().clamp(self.quant_min, self.quant_max)
        return codes.to(self.dtype), scales


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return x + (rounded - x).detach()


def _replace(node: Node, result: Node) -> None:
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
