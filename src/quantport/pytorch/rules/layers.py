"""Convolutions, matrix products, pools, norms, softmax and resizing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering import normalization, pooling
from quantport.lowering.arithmetic import batch_norm
from quantport.lowering.convolution import convolution, linear
from quantport.lowering.matmul import gemm, matmul
from quantport.lowering.normalization import group_norm, layer_norm, rms_norm
from quantport.lowering.resize import resize
from quantport.lowering.softmax import log_softmax, softmax
from quantport.lowering.transposed_convolution import transposed_convolution
from quantport.lowering.values import Value
from quantport.pytorch.rules.builder import NodeBuilder, Rules, aten

Sizes = Sequence[int]
_EPSILON = torch.finfo(torch.float32).eps


def _window(
    dims: int, kernel: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes = (1,)
) -> ir.Window:
    """Each option has a number for each of `dims` axes, or one for all."""

    def pair(sizes: Sizes | int, neutral: int = 1) -> tuple[int, int]:
        each = [sizes] if isinstance(sizes, int) else list(sizes)
        height, width = [neutral] * (2 - dims) + each * (dims // len(each))
        return height, width

    window = ir.Window(pair(kernel), pair(stride or kernel), pair(dilation))
    if padding == "same":  # an even kernel pads one more after than before
        rows, columns = (((span - 1) // 2, span // 2) for span in window.span)
    else:
        rows, columns = ((n, n) for n in pair(0 if isinstance(padding, str) else padding, 0))
    return replace(window, padding=(rows, columns))


def _convolution(b: NodeBuilder, *arguments: Any) -> Value:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = arguments
    if len(kernel := weight.shape[2:]) > 2:
        raise b.refusal("only 1-D and 2-D convolutions are supported", "Use those")
    window = _window(len(kernel), kernel, stride, padding, dilation)
    convolve = transposed_convolution if transposed else convolution
    return convolve(b, x, weight, bias, window, groups)


def _plain_convolution(b: NodeBuilder, *arguments: Any) -> Value:
    *first, groups = arguments
    return _convolution(b, *first, False, None, groups)


def _transposed_convolution(b: NodeBuilder, *arguments: Any) -> Value:
    *first, output_padding, groups, dilation = arguments
    return _convolution(b, *first, dilation, True, output_padding, groups)


def _max_pool(b: NodeBuilder, x: Value, *options: Any, dims: int = 2) -> Value:
    return pooling.max_pool(b, x, _window(dims, *options[:4]), dims)


def _average_pool(b: NodeBuilder, x: Value, *options: Any, dims: int = 2) -> Value:
    """`ceil_mode`, the fourth option, shows in the shape of the result."""
    return pooling.average_pool(b, x, _window(dims, *options[:3]), dims, *options[4:])


def _batch_norm(b: NodeBuilder, *arguments: Any) -> list[Value]:
    x, weight, bias, mean, variance, _, eps = arguments
    return [batch_norm(b, x, weight, bias, mean, variance, eps)]


def _instance_norm(b: NodeBuilder, x: Value, weight: Any, bias: Any, *options: Any) -> Value:
    mean, variance, own_statistics, _, eps, _ = options
    if own_statistics:
        return group_norm(b, x, x.shape[1], weight, bias, eps)
    return batch_norm(b, x, weight, bias, mean, variance, eps)


def _batch_statistics(b: NodeBuilder, x: Value, weight: Any, bias: Any, *options: Any) -> Any:
    others = range(2, len(x.shape))
    shape = [-1] + [1] * len(others)
    return [normalization.normalize(b, x, [0, *others], weight, bias, shape, options[-1])]


def _resize(b: NodeBuilder, x: Value, *options: Any) -> Value:
    def matrix(axis: int) -> np.ndarray:
        """PyTorch resizes one impulse for each position, which shows every weight."""
        size, after = x.shape[axis], [1] * (len(x.shape) - 1 - axis)
        impulses = torch.eye(size).reshape(size, *[1] * (axis - 1), size, *after)
        responses = b.call(impulses.expand(size, 1, *x.shape[2:]), *options).movedim(axis, 1)
        return responses.reshape(size, b.shape[axis], -1)[..., 0].double().numpy()

    return resize(b, x, {axis: matrix(axis) for axis in range(2, len(x.shape))})


def in_training(b: NodeBuilder, *_: Any) -> Any:
    raise b.refusal("it is in training mode", "Call model.eval() before quantizing")


RULES: Rules = {
    aten.convolution.default: _convolution,
    (aten.conv1d, aten.conv2d): _plain_convolution,
    (aten.conv_transpose1d.default, aten.conv_transpose2d.input): _transposed_convolution,
    aten.linear.default: linear,
    (aten.matmul.default, aten.mm.default, aten.bmm.default): matmul,
    (aten.mv.default, aten.dot.default): matmul,
    (aten.addmm.default, aten.baddbmm.default): gemm,
    aten.max_pool1d: partial(_max_pool, dims=1),
    aten.max_pool2d: _max_pool,
    aten.max_pool2d_with_indices.default: lambda *arguments: [_max_pool(*arguments)],
    aten.avg_pool1d.default: partial(_average_pool, dims=1),
    aten.avg_pool2d.default: _average_pool,
    aten.adaptive_avg_pool1d.default: lambda b, x, _: pooling.adaptive_average_pool(b, x, dims=1),
    (aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default): (
        lambda b, x, _: pooling.adaptive_average_pool(b, x)
    ),
    aten.adaptive_max_pool1d: lambda b, x, _: [pooling.adaptive_max_pool(b, x, dims=1)],
    aten.adaptive_max_pool2d.default: lambda b, x, _: [pooling.adaptive_max_pool(b, x)],
    aten.layer_norm.default: lambda *arguments: layer_norm(*arguments[:6]),
    aten.native_layer_norm.default: lambda *arguments: [layer_norm(*arguments)],
    aten.rms_norm.default: (
        lambda b, x, shape, gain, eps: rms_norm(b, x, shape, gain, _EPSILON if eps is None else eps)
    ),
    aten.group_norm.default: lambda *arguments: group_norm(*arguments[:6]),
    aten.native_group_norm.default: (
        lambda b, x, weight, bias, *sizes: [group_norm(b, x, sizes[3], weight, bias, sizes[4])]
    ),
    aten.instance_norm.default: _instance_norm,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _batch_statistics,
    aten._native_batch_norm_legit_functional: in_training,
    (aten.native_dropout.default, aten.bernoulli): in_training,
    (aten.softmax.int, aten._softmax.default): lambda b, x, axis, _: softmax(b, x, axis),
    aten._safe_softmax.default: lambda b, x, axis, _: softmax(b, x, axis, safe=True),
    (aten.log_softmax.int, aten._log_softmax.default): lambda b, x, dim, _: log_softmax(b, x, dim),
    (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec): _resize,
    (aten.upsample_bicubic2d.vec, aten._upsample_bicubic2d_aa.vec): _resize,
    aten._upsample_bilinear2d_aa.vec: _resize,
}
