"""What is left of a model after the passes, and that they change no bit."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantport as qp
from quantport import ir
from quantport.passes import optimize
from quantport.pytorch.capture import capture
from quantport.pytorch.walk import lower
from support.lowering import int8_weight, rounded
from support.quantized import Lambda


def steps(quantized, x):
    """The operators that do work."""
    before = lower(capture(quantized, (x,))).graph
    after = optimize(before)
    tensor = before.inputs[0].tensor
    data = [np.random.default_rng(0).integers(-128, 128, tensor.shape).astype(tensor.dtype)]
    for expected, actual in zip(
        *(ir.Interpreter(g).run(data) for g in (before, after)), strict=True
    ):
        assert np.array_equal(expected, actual)
    names = (type(node.op).__name__ for node in after.nodes)
    return " ".join(name for name in names if name != "Reshape")


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def conv(inputs=4, outputs=4, kernel=3, padding=1):
    return nn.Conv2d(inputs, outputs, kernel, padding=padding)


def residual(self, x):
    return self.b(torch.cat([F.relu(self.a(x) + x), x], 1)[:, 1:5].softmax(1)).mean(2)


CASES = {
    "only the ends of a channels-first model are transposed": (
        lambda: nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2), conv()),
        lambda: torch.randn(1, 4, 6, 6),
        "Transpose Conv Pool Conv Transpose",
    ),
    "a flatten moves into the weights after it": (
        lambda: nn.Sequential(conv(), nn.Flatten(), nn.Linear(80, 3)),
        lambda: image(2, 4, 4, 5),
        "Conv Conv",
    ),
    "an unflatten moves into the weights before it": (
        lambda: nn.Sequential(nn.Linear(5, 24), nn.Unflatten(1, (4, 2, 3)), conv(outputs=1)),
        lambda: torch.randn(2, 5),
        "Conv Conv",
    ),
    "padding joins the window": (
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), conv(outputs=1)),
        lambda: torch.randn(1, 4, 5, 5),
        "Transpose Conv",
    ),
    "so does a signal's causal padding": (
        lambda: nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(1, 4, 5), nn.Conv1d(4, 1, 3)),
        lambda: torch.randn(1, 1, 9),
        "Conv Conv",
    ),
    "padding with another value stays": (
        lambda: nn.Sequential(nn.ConstantPad2d(1, 0.5), conv(outputs=1)),
        lambda: image(1, 4, 5, 5),
        "Pad Conv",
    ),
    "operators that work in any order follow the convolutions": (
        lambda: Lambda(residual, a=conv(), b=conv(outputs=1)),
        lambda: image(1, 4, 5, 6),
        "Conv Map Map Concat Slice Reduce Reduce Map Map Conv Reduce",
    ),
    "tokens made of pixels need no transpose": (
        lambda: Lambda(lambda s, x: s.b(s.a(x).flatten(2).mT), a=conv(), b=nn.Linear(4, 3)),
        lambda: image(1, 4, 5, 6),
        "Conv Conv",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_steps(name):
    model, x, expected = CASES[name]
    model, x = model().eval(), x()
    assert steps(qp.quantize(model, [x]), x) == expected


def test_a_clamp_between_equal_grids_joins_the_layer_before():
    weight = int8_weight(torch.randn(6, 5))

    def forward(_, x):
        return rounded(rounded(F.linear(rounded(x, 0.02), weight()), 0.05).relu(), 0.05)

    assert steps(Lambda(forward), torch.randn(7, 5)) == "Conv"


def test_elementwise_layers_share_a_loop():
    def forward(_, x):
        x = rounded(x, 0.02)
        return rounded(rounded(x.sigmoid(), 0.01) * x, 0.02)

    assert steps(Lambda(forward), torch.randn(7, 5)) == "Map"
