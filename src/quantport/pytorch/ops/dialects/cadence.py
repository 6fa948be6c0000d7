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
        weight_zero_point = first(weight_zero_point).expand(ratio.numel())
    y = functional.linear(
        dequantize(x, 1.0, zero_point),
        dequantize(weight, ratio, weight_zero_point, blocks=along(weight, 0, ratio)),
        dequantize(bias, ratio, blocks=along(bias, 0, ratio)),
    )
    return quantize(y, 1.0, out_zero_point, x.dtype)


def first(parameter: Any) -> Any:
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
    y = dequantize(x, first(_ratio(multiplier, shift)), first(zero_point)).relu()
    return quantize(y, 1.0, out_zero_point, x.dtype)


def _arithmetic(operation: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    scale, zero_point, y, *y_grid, out_scale, out_zero_point = rest
    result = operation(dequantize(x, scale, zero_point), dequantize(y, *y_grid) if y_grid else y)
    return quantize(result, out_scale, out_zero_point, x.dtype)


for _name in ("add", "mul"):
    dialect.enter(
        Form.STATIC,
        f"quantized_{_name}",
        f"quantized_{_name}_Scalar",
        rewrite=partial(_arithmetic, getattr(torch, _name)),
    )


@dialect.rewrite(Form.STATIC, "quantized_layer_norm")
def layer_norm(x: Tensor, scale: Scale, zero_point: ZeroPoint, *rest: Any) -> Tensor:
    *parameters, out_scale, out_zero_point = rest
    y = functional.layer_norm(dequantize(x, scale, zero_point), *parameters)
    return quantize(y, out_scale, out_zero_point, x.dtype)


@dialect.rewrite(Form.STATIC, "quantized_softmax")
def softmax(x: Tensor, _mask: Any, dim: int, mask_type: int, start: Tensor, *grids: Any) -> Tensor:
    """With `mask_type` 1, row `r` sees the columns up to `start + r`."""
    scale, zero_point, out_scale, out_zero_point = grids
    y = dequantize(x, scale, zero_point)
    if mask_type == 1 and start.numel():
        rows = torch.arange(x.numel() // x.shape[-1]).reshape(*x.shape[:-1], 1)
        seen = (torch.arange(x.shape[-1]) <= first(start) + rows) & (first(start) >= 0)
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
