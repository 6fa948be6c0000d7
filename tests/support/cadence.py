"""Each pattern of Cadence's quantizers, as a small model, and its fused graph."""

import copy
from functools import cache, cached_property

import torch
from torch import nn
from torch.nn import functional as F

import quantport as qp
from quantport.pytorch.speed import quick_tracing
from support.quantized import Lambda, snr

ALLOWED_LOSS_DB = 1.5


def _gru(m, x):
    return m.gru(x[..., :8], x[..., 8:].contiguous())[0]


def _patterns():
    """By name: the quantizer, the model, its input's shape, and an operator that it must hold."""
    chain, conv1d, conv2d = nn.Sequential, nn.Conv1d, nn.Conv2d
    return {
        "keyword": (
            "Default",
            chain(conv1d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14, 10)),
            (1, 4, 16),
            "quantized_conv1d_ncl",
        ),
        "addmm": (
            "Default",
            Lambda(lambda m, x: torch.addmm(m.b, x, m.w), w=torch.randn(12, 5), b=torch.randn(5)),
            (3, 12),
            "quantized_linear",
        ),
        "matmul": (
            "Default",
            Lambda(lambda m, x: torch.bmm(x @ x.transpose(1, 2), x)),
            (2, 5, 6),
            "quantized_matmul",
        ),
        "depthwise1d": (
            "Default",
            conv1d(4, 8, 3, stride=2, padding=2, dilation=2, groups=4, bias=False),
            (1, 4, 15),
            "quantized_depthwise_conv1d_ncl",
        ),
        "image": (
            "Default",
            chain(
                conv2d(4, 6, (3, 2), (2, 1), 1, groups=2),
                nn.ReLU(inplace=True),
                nn.MaxPool2d(3, 2, 1),
                conv2d(6, 6, 3, padding=1, groups=6),
            ),
            (1, 4, 9, 8),
            "quantized_max_pool2d_nchw",
        ),
        "layer_norm": (
            "WithLayerNorm",
            chain(nn.Linear(8, 16), nn.LayerNorm(16)),
            (3, 8),
            "quantized_layer_norm",
        ),
        "add_cat": (
            "WakeWord",
            Lambda(
                lambda m, x: torch.cat([m.a(x) + x, m.b(x)], 1),
                a=nn.Linear(8, 8),
                b=nn.Linear(8, 4),
            ),
            (2, 8),
            "quantized_add",
        ),
        "conv_relu": (
            "FusedConvRelu",
            Lambda(
                lambda m, x: F.relu(F.relu(m.b(F.relu(m.a(x)).flatten(2))) + x.flatten(2)),
                a=conv2d(3, 4, 3, padding=1),
                b=conv1d(4, 3, 1),
            ),
            (1, 3, 5, 5),
            "quantized_conv2d_nchw",
        ),
        "softmax": ("WithSoftmax", nn.Softmax(-1), (3, 16), "quantized_softmax"),
        "linear16": ("With16BitLinearActivations", nn.Linear(12, 7), (2, 12), "quantized_linear"),
        "conv16": (
            "With16BitConvActivations",
            chain(conv2d(2, 4, 3, padding=1), nn.Flatten(2), conv1d(4, 3, 3, padding=1)),
            (1, 2, 4, 4),
            "quantized_conv2d_nchw",
        ),
        "matmul16": (
            "With16BitMatmulActivations",
            Lambda(lambda m, x: x @ x.transpose(0, 1)),
            (4, 6),
            "quantized_matmul",
        ),
        "w8a32_linear": ("W8A32Mixed", nn.Linear(8, 12), (1, 8), "quantized_w8a32_linear"),
        "w8a32_conv": ("W8A32Mixed", conv1d(4, 8, 3), (1, 4, 3), "quantized_w8a32_conv"),
        "w8a32_gru": (
            "W8A32Mixed",
            Lambda(_gru, gru=nn.GRU(8, 4)),
            (1, 1, 12),
            "quantized_w8a32_gru",
        ),
    }


PATTERNS = list(_patterns())


class Pattern:
    """A model that Cadence's `quantize_pt2` has fused."""

    @quick_tracing()
    def __init__(self, name):
        qp.register_ops()
        from executorch.backends.cadence.aot import compiler
        from executorch.backends.cadence.aot.quantizer import quantizer as quantizers

        torch.manual_seed(0)
        kind, model, shape, self.operator = _patterns()[name]
        self.model = nn.Sequential(model).eval()
        self.samples = [(torch.randn(shape) + 0.3,) for _ in range(32)]
        self.quantizer = getattr(quantizers, f"Cadence{kind}Quantizer")()
        # The steps of `quantize_pt2`, so as to keep the graph from before fusion.
        self.unfused = compiler.get_fake_quant_model(
            copy.deepcopy(self.model), self.samples[0], self.quantizer, self.samples
        )

    @cached_property
    @quick_tracing()
    def fused(self):
        from executorch.backends.cadence.aot import compiler

        program = torch.export.export(self.unfused, self.samples[0], strict=True)
        return compiler.apply_pre_edge_transform_passes(program, self.quantizer)

    def assert_faithful(self, run):
        models = self.model, self.unfused, run
        with torch.no_grad():
            assert_faithful(*(torch.stack([f(*x) for x in self.samples]) for f in models))


pattern = cache(Pattern)


def assert_faithful(ideal, quantized, results):
    """`results` are as close to the float model's as the quantized graph's are in PyTorch."""
    assert snr(ideal, quantized) > 20
    assert snr(ideal, results) >= snr(ideal, quantized) - ALLOWED_LOSS_DB
