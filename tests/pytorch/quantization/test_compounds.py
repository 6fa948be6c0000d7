"""Operators that the quantizer opens up run in integers, and compute what the float ones do."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quantport as qp
from support.agreement import assert_faithful
from support.quantized import Lambda, snr


def distances(m, pair):
    x, y = pair.unbind(1)
    return (
        F.cosine_similarity(x, y, -1),
        F.cosine_similarity(x, m.key, 2),
        F.cosine_similarity(x, y),
        F.pairwise_distance(x, y),
        F.pairwise_distance(x, m.key, p=1, keepdim=True),
        F.normalize(x, p=1),
        torch.linalg.vector_norm(x, torch.inf, (1, 2)),
    )


def products(m, pair):
    x, y = pair.unbind(1)
    return (
        m.pair(x, y[..., :3]),
        torch.baddbmm(y[..., :4], x, y.mT, alpha=0.3, beta=-2),
        torch.baddbmm(m.key[:4] * torch.nan, x, y.mT, alpha=2, beta=0),
    )


@pytest.mark.quick("distances")
@pytest.mark.parametrize("function", [distances, products])
def test_they_hold_in_integers(function):
    model = Lambda(function, key=torch.randn(8), pair=nn.Bilinear(8, 3, 5)).eval()
    samples = [(torch.randn(1, 2, 4, 8),) for _ in range(32)]
    quantized = qp.quantize(model, samples)
    for ideal, rounded in zip(model(*samples[0]), quantized(*samples[0]), strict=True):
        assert snr(ideal, rounded) > 20
    artifact = qp.compile(quantized, samples[0], target="reference", integer_only=True)
    assert_faithful(model, quantized, artifact, samples)
