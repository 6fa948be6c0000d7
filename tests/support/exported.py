"""Quantized models for the targets that go through PyTorch's exporters, and a check of them."""

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.utils import _pytree as pytree
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import quantport as qp
from support.quantized import snr

decomposed = torch.ops.quantized_decomposed


def rounded(x, scale=0.03, zero_point=3, low=-128, high=127, dtype=torch.int8):
    grid = (scale, zero_point, low, high, dtype)
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)


def codes(*shape, low=-127, high=127, dtype=torch.int8):
    return torch.randint(low, high + 1, shape).to(dtype)


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 500


def by_channel(values, steps, zero_points=None, axis=0):
    limits = torch.iinfo(values.dtype)
    return decomposed.dequantize_per_channel(
        values, steps, zero_points, axis, limits.min, limits.max, values.dtype
    )


def with_quantizer(model, x, quantizer):
    prepared = prepare_pt2e(torch.export.export(model.eval(), (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)


def xnnpack(**options):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as upstream

    return upstream.XNNPACKQuantizer().set_global(
        upstream.get_symmetric_quantization_config(**options)
    )


def small_cnn():
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=4), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(128, 10)).eval()


class AddLinearClamp(nn.Module):
    def __init__(self):
        super().__init__()
        self.param = nn.Parameter(torch.rand(3, 4))
        self.linear = nn.Linear(4, 5)

    def forward(self, x):
        return self.linear(x + self.param).clamp(0, 1)


@torch.no_grad()
def agrees(module, target, *inputs, decibels=45, **options):
    """Compiles `module`, and requires its results to be PyTorch's but for rare rounding ties."""
    artifact = qp.compile(module, inputs, target=target, **options)
    results = (pytree.tree_leaves(model(*inputs)) for model in (module, artifact))
    for expected, actual in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert torch.equal(expected, actual) or snr(expected, actual) >= decibels
    return artifact
