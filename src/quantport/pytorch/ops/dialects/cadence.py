"""`cadence`: each fused operator as dequantize, ATen, quantize. These follow the C++ kernels.

Some operators keep only the ratio of their scales. Their rewrites give the output a scale of 1.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantport.errors import QuantportError
from quantport.pytorch.ops.canonical import Scale, ZeroPoint, along, dequantize, quantize
from quantport.pytorch.ops.dialects.decomposed import dequantize_rows
from quantport.pytorch.ops.registry import Dialect, Form

dialect = Dialect("cadence")
Sizes = list[int]


def _ratio(multiplier: Any, shift: Any) -> Scale:
    return multiplier / 2**31 * 2.0**shift


@dialect.rewrite(Form.STATIC, "quantize_per_tensor")
def quantize_per_tensor(x: Tensor, scale: float, zero_point: int, *rest: Any) -> Tensor:
    """Cadence's kernel saturates at the limits of the type, and ignores the given bounds."""
    return quantize(x, scale, zero_point, rest[-1])


@dialect.rewrite(Form.STATIC, "dequantize_per_tensor", "dequantize")
def dequantize_per_tensor(x: Tensor, scale: Scale, zero_point: ZeroPoint, *_: Any) -> Tensor:
    return dequantize(x, scale, zero_point)


@dialect.rewrite(Form.STATIC, "requantize")
def requantize(x: Tensor, scale: Scale, zero_point: ZeroPoint, *output: Any) -> Tensor:
    return quantize(dequantize(x, scale, zero_point), *output)


@dialect.rewrite(Form.STATIC, "quantized_linear", "quantized_fully_connected")
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    zero_point: int,
    weight_zero_point: ZeroPoint,
    multiplier: Any,
    shift: Any,
    out_zero_point: int,
    _offset: Any,
) -> Tensor:
    ratio = _ratio(multiplier, shift)
    if isinstance(ratio, Tensor):  # one for each output, or one for all
        weight_zero_point = _first(weight_zero_point).expand(ratio.numel())
    y = functional.linear(
        dequantize(x, 1.0, zero_point),
        dequantize(weight, ratio, weight_zero_point, blocks=along(weight, 0, ratio)),
        dequantize(bias, ratio, blocks=along(bias, 0, ratio)),
    )
    return quantize(y, 1.0, out_zero_point, x.dtype)


def _first(parameter: Any) -> Any:
    """The kernels read only the first element of most parameters that come as tensors."""
    return parameter.reshape(-1)[:1] if isinstance(parameter, Tensor) else parameter


@dialect.rewrite(Form.STATIC, "quantized_matmul")
def matmul(
    a: Tensor,
    a_zero_point: int,
    b: Tensor,
    b_zero_point: int,
    _bias: Any,
    multiplier: int,
    shift: int,
    out_zero_point: int,
    is_transposed: bool,
) -> Tensor:
    x, y = dequantize(a, 1.0, a_zero_point), dequantize(b, _ratio(multiplier, shift), b_zero_point)
    if x.shape[:-2] != y.shape[:-2]:  # the matrices pair up in order, with no broadcasting
        batch = (x if x.dim() > y.dim() else y).shape[:-2]
        x, y = x.reshape(*batch, *x.shape[-2:]), y.reshape(*batch, *y.shape[-2:])
    product = x @ (y.transpose(-1, -2) if is_transposed else y)
    return quantize(product, 1.0, out_zero_point, a.dtype)


@dialect.rewrite(Form.STATIC, "quantized_relu")
def relu(x: Tensor, zero_point: Any, out_zero_point: int, multiplier: Any, shift: Any) -> Tensor:
    y = dequantize(x, _first(_ratio(multiplier, shift)), _first(zero_point)).relu()
    return quantize(y, 1.0, out_zero_point, x.dtype)


def _arithmetic(operation: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    scale, zero_point, y, *y_qparams, out_scale, out_zero_point = rest
    y = dequantize(y, *y_qparams) if y_qparams else y  # the `Scalar` operators take a number
    result = operation(dequantize(x, scale, zero_point), y)
    return quantize(result, out_scale, out_zero_point, x.dtype)


for _name in ("add", "mul"):
    _rewrite = partial(_arithmetic, getattr(torch, _name))
    dialect.enter(Form.STATIC, f"quantized_{_name}", f"quantized_{_name}_Scalar", rewrite=_rewrite)


@dialect.rewrite(Form.STATIC, "quantized_layer_norm")
def layer_norm(x: Tensor, scale: Scale, zero_point: ZeroPoint, *rest: Any) -> Tensor:
    *parameters, out_scale, out_zero_point = rest
    y = functional.layer_norm(dequantize(x, scale, zero_point), *parameters)
    return quantize(y, out_scale, out_zero_point, x.dtype)


@dialect.rewrite(Form.STATIC, "quantized_softmax")
def softmax(
    x: Tensor, _mask: Any, dim: int, mask_type: int, start: Tensor, *qparams: Any
) -> Tensor:
    """With `mask_type` 1, row `r` sees the columns up to `start + r`."""
    scale, zero_point, out_scale, out_zero_point = qparams
    y = dequantize(x, scale, zero_point)
    if mask_type == 1 and start.numel():
        rows = torch.arange(x.numel() // x.shape[-1]).reshape(*x.shape[:-1], 1)
        seen = (torch.arange(x.shape[-1]) <= _first(start) + rows) & (_first(start) >= 0)
        y = y.masked_fill(~seen, torch.finfo(y.dtype).min).softmax(dim) * seen
    else:
        y = y.softmax(dim)
    return quantize(y, out_scale, out_zero_point, x.dtype)


@dialect.rewrite(Form.STATIC, "quantized_embedding_byte")
def embedding(table: Tensor, scales: Tensor, zero_points: Any, indices: Tensor, _: bool) -> Tensor:
    return functional.embedding(indices, dequantize_rows(table, scales, zero_points))


@dialect.rewrite(Form.FLOAT, "quantized_w8a32_linear")
def float_linear(x: Tensor, weight: Tensor, scale: float, bias: Tensor, b_scale: float) -> Tensor:
    return functional.linear(x, dequantize(weight, scale), dequantize(bias, b_scale))


@dialect.rewrite(Form.FLOAT, "quantized_w8a32_gru")
def gru_step(x: Tensor, hidden: Tensor, *parameters: Any) -> Tensor:
    """One step. The result stacks the two that `nn.GRU` returns, which are then equal."""
    x_weight, x_scale, h_weight, h_scale, x_bias, bias_scale, h_bias = parameters
    if hidden.numel() != x.shape[0] * x.shape[1] * hidden.shape[-1]:
        raise QuantportError(
            "cadence::quantized_w8a32_gru computes one step of one layer, but was fused from "
            "more. Call the GRU a step at a time, or quantize it with quantport.quantize."
        )
    hidden = hidden.reshape(*x.shape[:2], -1)
    from_x = float_linear(x, x_weight, x_scale, x_bias, bias_scale).chunk(3, -1)
    from_h = float_linear(hidden, h_weight, h_scale, h_bias, bias_scale).chunk(3, -1)
    reset, update = (torch.sigmoid(from_x[gate] + from_h[gate]) for gate in (0, 1))
    candidate = torch.tanh(from_x[2] + reset * from_h[2])
    return torch.stack([candidate + update * (hidden - candidate)] * 2)


@dialect.rewrite(Form.FLOAT, "_softmax_f32_f32")
def float_softmax(x: Tensor, dim: int, _: Any) -> Tensor:
    return x.softmax(dim)


@dialect.rewrite(Form.FLOAT, "where_Scalar")
def where(condition: Tensor, chosen: float, other: float) -> Tensor:
    return torch.where(condition, chosen, other)


dialect.enter(Form.FLOAT, "fully_connected", rewrite=functional.linear)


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
    real, scale = dequantize(x, 1.0, zero_point), _first(scale)
    if is_last:
        is_depthwise = weight.dim() < x.dim()  # its weights are [*kernel, outputs]
        weight = weight.movedim(-1, 0).unsqueeze(1) if is_depthwise else weight.movedim(-1, 1)
        real = real.movedim(-1, 1)
    weight = dequantize(weight.contiguous(), scale, _first(weight_zero_point))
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
    y = x if is_real else dequantize(x, 1.0, _first(zero_point))
    y = functional.avg_pool2d(y, kernel, stride or kernel, padding or 0, *options)
    y = y if is_real else quantize(y, 1.0, _first(zero_point), x.dtype)
    return y.movedim(1, -1).contiguous() if is_last else y


def _as_image(x: Tensor, zero_point: ZeroPoint, is_last: bool) -> Tensor:
    """[batch, channels, height, width] in real numbers, so that padding is zeros."""
    x = x.movedim(-1, 1) if is_last else x
    x = x.unsqueeze(2) if x.dim() == 3 else x
    return x if x.is_floating_point() else dequantize(x, 1.0, _first(zero_point))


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
    return y if x.is_floating_point() else quantize(y, 1.0, _first(zero_point), x.dtype)


@dialect.rewrite(Form.STATIC, "im2row")
def im2row(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, *rest: Any) -> Tensor:
    stride, zero_point, is_last = rest
    rows, columns = padding
    image = functional.pad(_as_image(x, zero_point, is_last), (columns, columns, rows, rows))
    return _like(x, zero_point, _patches(image, kernel, dilation, stride))


@dialect.rewrite(Form.STATIC, "transposed_im2row")
def transposed_im2row(x: Tensor, kernel: Sizes, dilation: Sizes, *rest: Any) -> Tensor:
    """The patches of the input with `stride - 1` zeros after each of its rows and columns."""
    padding, stride, output_padding, zero_point, is_last = rest
    image = _as_image(x, zero_point, is_last)[:, :, :, None, :, None]
    image = functional.pad(image, (0, stride[1] - 1, 0, 0, 0, stride[0] - 1))
    margins = []
    for axis in (1, 0):
        margin = dilation[axis] * (kernel[axis] - 1) - padding[axis]
        margins += [margin, margin + output_padding[axis] - (stride[axis] - 1)]
    image = functional.pad(image.flatten(4, 5).flatten(2, 3), margins)
    patches = _patches(image, kernel, dilation, [1, 1])
    return _like(x, zero_point, patches.transpose(2, 3) if is_last else patches)


dialect.decline("no other target has a singular value decomposition", "linalg_svd")
dialect.decline(
    "it schedules the DSP's memory transfers",
    *("idma_copy", "idma_load", "idma_store", "idma_wait", "slice_scatter_"),
)
dialect.decline(
    "no quantizer or pass of Cadence emits it",
    *("quantized_transposed_conv", "roi_align_box_processor", "sdpa_bitwise_mask_gen"),
    *("rope", "rope_rotate_stacked_halves", "quantized_rope_rotate_stacked_halves"),
)
