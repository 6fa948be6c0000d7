import pytest
import torch
from torch import nn
from torch.nn import functional

from quantport.pytorch.capture import capture
from quantport.pytorch.exporters.common.build import float_layers, layer_costs
from support.exported import by_channel, codes, rounded, scales
from support.quantized import Lambda


def product(m, x):
    return functional.linear(x, by_channel(m.codes, m.steps))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: rounded(product(m, rounded(x)).relu()).flatten(), []),
        (lambda m, x: rounded(x.long().float() / 255).argmax(), []),
        (lambda m, x: rounded(x * 2), ["mul"]),
        (lambda m, x: rounded(product(m, x)), ["linear"]),
        (lambda m, x: product(m, rounded(x)).relu(), ["linear", "relu"]),
        (lambda m, x: rounded(m.plain(rounded(x))), ["plain"]),
        (lambda m, x: rounded(product(m, rounded(x)).softmax(1)), ["linear", "softmax"]),
    ],
)
def test_float_layers(function, expected):
    model = Lambda(function, codes=codes(4, 4), steps=scales(4), plain=nn.Linear(4, 4))
    assert float_layers(capture(model, (torch.randn(2, 4),)).exported) == expected


def test_macs():
    model = nn.Sequential(
        nn.Conv1d(4, 6, 3, groups=2), nn.ConvTranspose1d(6, 2, 2, 2), nn.Linear(16, 5)
    )
    costs = layer_costs(capture(model, (torch.randn(1, 4, 10),)).exported)
    expected = {"0": 6 * 8 * 2 * 3, "1": 6 * 8 * 2 * 2, "2": 2 * 5 * 16}
    assert {cost.layer: cost.macs for cost in costs} == expected
