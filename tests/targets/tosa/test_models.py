"""Whole models on the `tosa` target."""

import inspect

import pytest
import torch
from torch import nn

import quantport as qp
from quantport.pytorch.source import TorchSource
from support.targets import compiled

ACTIVATIONS = [
    *(nn.CELU, nn.ELU, nn.GELU, nn.Hardshrink, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh),
    *(nn.LeakyReLU, nn.LogSigmoid, nn.Mish, nn.PReLU, nn.ReLU, nn.ReLU6, nn.RReLU, nn.SELU),
    *(nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Softshrink, nn.Softsign, nn.Tanh, nn.Tanhshrink),
    *(nn.Threshold, nn.GLU, nn.Softmax, nn.Softmin, nn.LogSoftmax),
]
ARGUMENTS = {"threshold": 0.7, "value": -1.5, "dim": -1}


class EveryActivation(nn.Module):
    """Each one has its own slice of a linear layer's result, which it may overwrite."""

    def __init__(self, inplace):
        super().__init__()
        self.activations = nn.ModuleList()
        for kind in ACTIVATIONS:
            accepted = inspect.signature(kind).parameters
            given = {**ARGUMENTS, "inplace": inplace} if kind is not nn.Softplus else {}
            if "inplace" in accepted or not inplace:
                self.activations.append(kind(**{k: v for k, v in given.items() if k in accepted}))
        self.linear = nn.Linear(8, 16)

    def forward(self, x):
        x = self.linear(x)
        return tuple(activation(x.clone()) for activation in self.activations)


def snr(expected, actual):
    return 10 * torch.log10(expected.square().sum() / (expected - actual).square().sum())


@pytest.mark.quick("a8w8-plain", "a16w8-inplace")
@pytest.mark.parametrize("inplace", [False, True], ids=["plain", "inplace"])
@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_every_activation(scheme, inplace):
    model, x = EveryActivation(inplace).eval().requires_grad_(False), 4 * torch.randn(200, 8)
    quantized = qp.quantize(model, [x], scheme)
    source = TorchSource(quantized, (x,))
    assert not compiled(source).report().float_layers
    reference, *others = (compiled(source, target)(x) for target in ("reference", "c", "tosa"))
    rows = zip(model.activations, model(x), quantized(x), reference, *others, strict=True)
    for activation, ideal, simulated, expected, *actual in rows:
        assert snr(ideal, expected) >= snr(ideal, simulated) - 1.5, activation
        assert all(torch.equal(expected, result) for result in actual), activation


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.norm = nn.GRU(4, 6, batch_first=True), nn.LayerNorm(6)

    def forward(self, x):
        x = self.norm(self.gru(x)[0])
        return torch.softmax(x @ x.transpose(1, 2), -1) @ x


def test_recurrence_norms_and_attention_even_on_the_smallest_npu():
    x = torch.randn(1, 3, 4)
    source = TorchSource(qp.quantize(Sequence().eval(), [x]), (x,))
    assert torch.equal(compiled(source, "ethos-u55-32")(x), compiled(source)(x))


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(1, 4))
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        y = self.mix(self.history) + x
        self.history.copy_(x)
        return y


def test_state_is_refused_by_layer():
    samples = [torch.randn(1, 4) for _ in range(3)]
    with pytest.raises(qp.QuantportError, match=r"layer '(mix|.*history)'.*between calls"):
        qp.compile(qp.quantize(Streaming().eval(), samples), (samples[0],), target="tosa")
