"""Convolutions, and linear layers as 1x1 convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.registry import rule
from quantport.lowering.spatial import from_nhwc, pair, to_nhwc
from quantport.lowering.values import Constant, Value
from quantport.lowering.weighted_sum import Core, weighted_sum
from quantport.pytorch.rules.dynamic import Tokens
from quantport.pytorch.rules.transposed_convolution import transposed_convolution

aten = torch.ops.aten


@rule(aten.conv1d, aten.conv2d)
def convolution(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Value:
    dims = len(weight.shape) - 2
    kernel = pair(weight.shape[2:], dims, 1)
    window = ir.Window(kernel, pair(stride, dims, 1), pair(dilation, dims, 1))
    if padding == "same":  # an even kernel pads one more after than before
        rows, columns = (((span - 1) // 2, span // 2) for span in window.span)
    else:
        amounts = pair(0 if isinstance(padding, str) else padding, dims, 0)
        rows, columns = ((amount, amount) for amount in amounts)
    return weighted_sum(
        b,
        x,
        weight,
        bias,
        replace(window, padding=(rows, columns)),
        groups,
        arrange=lambda w: w.reshape(*w.shape[:2], *kernel).transpose(0, 2, 3, 1),
        apply=lambda core, tensor: from_nhwc(b, core(to_nhwc(b, tensor, dims))),
    )


@rule(aten.convolution.default)
def any_convolution(
    b: Builder, x: Value, weight: Value, bias: Value | None, *options: Any
) -> Value:
    stride, padding, dilation, transposed, extra, groups = options
    if len(weight.shape) > 4:
        raise b.refusal("only 1-D and 2-D convolutions are supported", "Use those")
    if transposed:
        return transposed_convolution(b, x, weight, bias, stride, padding, extra, groups, dilation)
    return convolution(b, x, weight, bias, stride, padding, dilation, groups)


@rule(aten.linear.default)
def linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if isinstance(x, Tokens) and isinstance(weight, Constant) and (blocks := weight.blocks()):
        return x.linear(b, *blocks, bias)
    features = weight.shape[-1]

    def apply(core: Core, tensor: ir.Tensor) -> ir.Tensor:
        rows = b.reshape(tensor, (1, 1, tensor.size // features, features))
        return b.reshape(core(rows), b.shape)

    return weighted_sum(
        b, x, weight, bias, ir.Window(), 1, lambda w: w.reshape(-1, 1, 1, features), apply
    )
