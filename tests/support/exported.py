"""Quantized models for the targets that go through PyTorch's exporters, and a check of them."""

from functools import cache

import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torch.utils import _pytree as pytree
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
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


def xnnpack(*norm_patterns, **options):
    """XNNPACK's quantizer. It exports each of its patterns with a norm, so it keeps only these."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as upstream

    quantizer = upstream.XNNPACKQuantizer()
    quantizer.SUPPORTED_PATTERNS = [
        x for x in quantizer.SUPPORTED_PATTERNS if "_bn" not in x.name or x.name in norm_patterns
    ]
    return quantizer.set_global(upstream.get_symmetric_quantization_config(**options))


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


def mlp():
    return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 32)).eval()


def with_int4_groups(model, size):
    config = Int8DynamicActivationIntxWeightConfig(torch.int4, weight_granularity=PerGroup(size))
    quantize_(model, config)
    return model


@cache
def int4_pte():
    """A model from torchao's `quantize_`, an input, and its ExecuTorch artifact."""
    torch.manual_seed(0)
    model, x = with_int4_groups(mlp(), 32), torch.randn(1, 256)
    return model, x, agrees(model, "executorch", x)


class SideBySide(nn.Module):
    """Several models as one, with an input for each. Exporters have a large cost for each model."""

    def __init__(self, *models):
        super().__init__()
        self.models = nn.ModuleList(models)
        self.training = False  # `eval` is an error in a module from PT2E

    def forward(self, *inputs):
        return [model(x) for model, x in zip(self.models, inputs, strict=True)]


@torch.no_grad()
def agrees(module, target, *inputs, decibels=45, **options):
    """Compiles `module`, and requires its results to be PyTorch's but for rare rounding ties.

    For a `SideBySide`, `decibels` may be a list with a limit for each model.
    """
    artifact = qp.compile(module, inputs, target=target, **options)
    wanted, got = module(*inputs), artifact(*inputs)
    if not isinstance(decibels, list):
        wanted, got, decibels = [wanted], [got], [decibels]
    for *results, least in zip(wanted, got, decibels, strict=True):
        for expected, actual in zip(*map(pytree.tree_leaves, results), strict=True):
            assert actual.dtype == expected.dtype
            assert torch.equal(expected, actual) or snr(expected, actual) >= least
    return artifact
