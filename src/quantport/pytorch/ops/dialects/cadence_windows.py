"""`cadence`: convolution, pooling and patch extraction, in either layout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantport.pytorch.ops.canonical import ZeroPoint, dequantize, quantize
from quantport.pytorch.ops.dialects.cadence import dialect, first
from quantport.pytorch.ops.registry import Form

Sizes = list[int]


@dialect.rewrite(Form.FLOAT, "conv1d", "conv2d", "conv3d")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Sizes, pad: Sizes, dilation: Sizes, groups: int
) -> Tensor:
    rank = x.dim() - 2  # a one-dimensional layer may come with sizes for two
    window = (sizes[-rank:] for sizes in (stride, pad, dilation))
    return getattr(functional, f"conv{rank}d")(x, weight, bias, *window, groups)


def _quantized_conv(is_last: bool, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    """`is_last` says where the channels are. The multiplier and shift repeat the scales."""
    *window, zero_point, weight_zero_point, scale, out_scale, out_zero_point = rest[:9]
    real, scale = dequantize(x, 1.0, zero_point), first(scale)
    if is_last:
        is_depthwise = weight.dim() < x.dim()  # its weights are [*kernel, outputs]
        weight = weight.movedim(-1, 0).unsqueeze(1) if is_depthwise else weight.movedim(-1, 1)
        real = real.movedim(-1, 1)
    weight = dequantize(weight.contiguous(), scale, first(weight_zero_point))
    y = convolve(real, weight, dequantize(bias, scale), *window)
    codes = quantize(y, out_scale, out_zero_point, x.dtype)
    return codes.movedim(1, -1).contiguous() if is_last else codes


dialect.enter(
    Form.STATIC,
    *("quantized_conv1d_ncl", "quantized_depthwise_conv1d_ncl", "quantized_conv2d_nchw"),
    rewrite=partial(_quantized_conv, False),
)
dialect.enter(
    Form.STATIC,
    *("quantized_conv1d_nlc", "quantized_depthwise_conv1d_nlc"),
    *("quantized_conv2d_nhwc", "quantized_conv2d_depthwise_nhwc"),
    rewrite=partial(_quantized_conv, True),
)


@dialect.rewrite(Form.FLOAT, "quantized_w8a32_conv")
def float_conv(x: Tensor, weight: Tensor, scale: float, bias: Tensor, b_scale: float) -> Tensor:
    """The input has its channels last, and the result has them first."""
    weight = dequantize(weight.permute(1, 2, 0).contiguous(), scale)
    return functional.conv1d(x.permute(0, 2, 1), weight, dequantize(bias, b_scale))


@dialect.rewrite(Form.FLOAT, "transposed_convolution")
def transposed_conv(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    """Cadence stores the weights of the equivalent plain convolution."""
    stride, padding, dilation, output_padding, groups, is_last = rest
    if is_last:
        x, weight = x.movedim(-1, 1), weight.movedim(-1, 1)
    weight = weight.transpose(0, 1).flip(list(range(2, weight.dim())))
    operation = getattr(functional, f"conv_transpose{x.dim() - 2}d")
    y = operation(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return y.movedim(1, -1).contiguous() if is_last else y


@dialect.rewrite(Form.STATIC, "quantized_max_pool2d_nchw")
def max_pool(x: Tensor, *window: Any) -> Tensor:
    return quantize(functional.max_pool2d(dequantize(x, 1.0), *window), 1.0, 0, x.dtype)


@dialect.rewrite(Form.STATIC, "quantized_max_pool2d_nhwc")
def max_pool_channels_last(x: Tensor, *window: Any) -> Tensor:
    return max_pool(x.movedim(-1, 1), *window).movedim(1, -1).contiguous()


@dialect.rewrite(Form.STATIC, "avg_pool2d")
def average_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Tensor:
    ceil_mode, counts_padding, divisor, zero_point, is_last = rest
    if ceil_mode and counts_padding:  # unlike in ATen, a window counts in full where it overhangs
        divisor = divisor or kernel[0] * kernel[-1]
    options = (ceil_mode, counts_padding, divisor)
    x, is_real = x.movedim(-1, 1) if is_last else x, x.is_floating_point()
    y = x if is_real else dequantize(x, 1.0, first(zero_point))
    y = functional.avg_pool2d(y, kernel, stride or kernel, padding or 0, *options)
    y = y if is_real else quantize(y, 1.0, first(zero_point), x.dtype)
    return y.movedim(1, -1).contiguous() if is_last else y


def _as_image(x: Tensor, zero_point: ZeroPoint, is_last: bool) -> Tensor:
    """[batch, channels, height, width] in real numbers, so that padding is zeros."""
    x = x.movedim(-1, 1) if is_last else x
    x = x.unsqueeze(2) if x.dim() == 3 else x
    return x if x.is_floating_point() else dequantize(x, 1.0, zero_point)


def _patches(image: Tensor, kernel: Sizes, dilation: Sizes, stride: Sizes) -> Tensor:
    """[batch, positions, channels, taps]"""
    height, width = (
        [slice(tap * step, size - (taps - 1 - tap) * step, hop) for tap in range(taps)]
        for size, taps, step, hop in zip(image.shape[2:], kernel, dilation, stride, strict=True)
    )
    shifted = [image[:, :, rows, columns] for rows in height for columns in width]
    return torch.stack(shifted, -1).flatten(2, 3).transpose(1, 2)


def _like(x: Tensor, zero_point: ZeroPoint, y: Tensor) -> Tensor:
    y = y.flatten(2).contiguous()
    return y if x.is_floating_point() else quantize(y, 1.0, zero_point, x.dtype)


@dialect.rewrite(Form.STATIC, "im2row")
def im2row(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, *rest: Any) -> Tensor:
    stride, zero_point, is_last = rest
    rows, columns = padding
    image = functional.pad(_as_image(x, first(zero_point), is_last), (columns, columns, rows, rows))
    return _like(x, first(zero_point), _patches(image, kernel, dilation, stride))


@dialect.rewrite(Form.STATIC, "transposed_im2row")
def transposed_im2row(x: Tensor, kernel: Sizes, dilation: Sizes, *rest: Any) -> Tensor:
    """The patches of the input with `stride - 1` zeros after each of its rows and columns."""
    padding, stride, output_padding, zero_point, is_last = rest
    image = _as_image(x, first(zero_point), is_last)[:, :, :, None, :, None]
    image = functional.pad(image, (0, stride[1] - 1, 0, 0, 0, stride[0] - 1))
    margins = []
    for axis in (1, 0):
        margin = dilation[axis] * (kernel[axis] - 1) - padding[axis]
        margins += [margin, margin + output_padding[axis] - (stride[axis] - 1)]
    image = functional.pad(image.flatten(4, 5).flatten(2, 3), margins)
    patches = _patches(image, kernel, dilation, [1, 1])
    return _like(x, first(zero_point), patches.transpose(2, 3) if is_last else patches)
