"""Convolutions, and linear layers as 1x1 convolutions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.registry import rule
from quantport.lowering.spatial import from_nhwc, pair, to_nhwc
from quantport.lowering.values import Constant, Deferred, Floats, Quantized, Value, small_integers

aten = torch.ops.aten
Arrange = Callable[[np.ndarray], np.ndarray]  # from PyTorch's weights to the IR's
Apply = Callable[[ir.Conv, ir.Tensor], ir.Tensor]  # with the reshapes before and after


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
        apply=lambda conv, tensor: from_nhwc(b, b.add(conv, to_nhwc(b, tensor, dims))),
    )


@rule(aten.convolution.default)
def any_convolution(
    b: Builder, x: Value, weight: Value, bias: Value | None, *options: Any
) -> Value:
    stride, padding, dilation, transposed, _, groups = options
    if transposed or len(weight.shape) > 4:
        raise b.refusal("only plain 1-D and 2-D convolutions are supported", "Use those")
    return convolution(b, x, weight, bias, stride, padding, dilation, groups)


@rule(aten.linear.default)
def linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    features = weight.shape[-1]

    def apply(conv: ir.Conv, tensor: ir.Tensor) -> ir.Tensor:
        rows = b.reshape(tensor, (1, 1, tensor.size // features, features))
        return b.reshape(b.add(conv, rows), b.shape)

    return weighted_sum(
        b, x, weight, bias, ir.Window(), 1, lambda w: w.reshape(-1, 1, 1, features), apply
    )


def weighted_sum(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    window: ir.Window,
    groups: int,
    arrange: Arrange,
    apply: Apply,
) -> Value:
    """In integers if the input and the weights are quantized, and in float if not."""
    if not isinstance(weight, Constant) or not isinstance(bias, Constant | None):
        raise b.refusal("its weights are computed at run time", "Make them parameters")
    weights = arrange(weight.array).astype(np.float32)
    biases = np.broadcast_to(bias.array if bias else 0.0, len(weights))
    if not (np.isfinite(weights).all() and np.isfinite(biases).all()):
        raise b.refusal("its weights are not finite", "Check the training run")
    float_conv = ir.Conv(weights, biases.astype(np.float32), window, groups)

    codes, int8_weights = small_integers(x), _int8_weights(weight, arrange)
    if not codes or not int8_weights:
        return Floats(b, apply(float_conv, x.floats()))
    conv, scale = _integer_conv(float_conv, codes, *int8_weights, biases)
    wide = codes.grid.dtype == ir.INT16

    def in_float() -> ir.Tensor:
        if conv.bound(codes.grid.dtype) >= 2**31:
            return apply(float_conv, x.floats())
        along_channels = [-1] + [1] * (len(weight.shape) - 2) if len(scale) > 1 else []
        scales = ir.Tensor.constant(scale.astype(np.float32).reshape(along_channels))
        return b.map(lambda total, s: total.cast(ir.FLOAT32) * s, apply(conv, codes.tensor), scales)

    return Deferred(
        b.shape,
        lambda grid: apply(replace(conv, rescale=grid.rescale(scale, wide=wide)), codes.tensor),
        in_float,
    )


def _int8_weights(weight: Constant, arrange: Arrange) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights' integers and each output's scale, if they are of that form."""
    if weight.encoding is None:
        return None
    steps, scales = (arrange(part.numpy()) for part in weight.encoding)
    if steps.min() < -128 or steps.max() > 127 or np.ptp(scales, axis=(1, 2, 3)).any():
        return None
    return steps, scales[:, 0, 0, 0]


def _integer_conv(
    conv: ir.Conv, x: Quantized, steps: np.ndarray, weight_scale: np.ndarray, bias: np.ndarray
) -> tuple[ir.Conv, np.ndarray]:
    """`conv` in integers, and what a step of each output's sum stands for."""
    scale = x.grid.scale * np.where(weight_scale > 0, weight_scale, 1.0)
    # Where a bias dwarfs its weights it would overflow the sum. Coarser weights then make room,
    # and lose nothing that the output's grid could show.
    room = 2**30 if x.grid.dtype == ir.INT8 else 2**46
    coarser = np.maximum(1, np.ceil(np.abs(bias) / scale / room))
    weights = np.rint(steps / coarser.reshape(-1, 1, 1, 1)).astype(np.int8)
    biases = np.rint(bias / (scale * coarser)).astype(np.int64)
    return replace(conv, weight=weights, bias=biases, zero_point=x.grid.zero_point), scale * coarser
