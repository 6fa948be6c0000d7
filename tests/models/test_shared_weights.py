"""Weights that a PyTorch model uses twice are in the C once."""

import pytest
import torch
from torch import nn

import quantport as qp

WORDS, WIDTH = 200, 64


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        rows = self.embed(tokens)
        return rows, self.head(rows.relu())


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x):
        return [self.conv(nn.functional.avg_pool2d(x, n)) for n in (1, 2, 4)]


def constants(artifact):
    return sum(layer.flash for layer in artifact.report().layers)


@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
def test_a_tied_embedding_holds_for_tokens_that_calibration_never_saw(scheme):
    model, unseen = Tied().eval(), torch.tensor([[1, 7, WORDS - 1]])
    with torch.no_grad():
        model.embed.weight[7] *= 1.5
        model.embed.weight[0] *= 0.1
    quantized = qp.quantize(model, [torch.zeros_like(unseen)], scheme=scheme)
    artifact = qp.compile(quantized, (unseen,), target="cortex-m4", integer_only=True)
    assert artifact.verify([unseen]).ok
    assert (artifact(unseen)[0] - model(unseen)[0]).abs().max() < 0.05
    qp.compile(quantized, (unseen,), target="ethos-u55-128")  # which looks up 16 bits at most
    assert WORDS * WIDTH < constants(artifact) < 1.25 * WORDS * WIDTH


def test_a_convolution_on_each_level_of_a_pyramid():
    model, x = Pyramid().eval(), torch.randn(1, 32, 4, 4)
    artifact = qp.compile(qp.quantize(model, [x]), (x,), target="cortex-m4", integer_only=True)
    assert artifact.verify([x]).ok
    assert constants(artifact) < 1.1 * model.conv.weight.numel()
