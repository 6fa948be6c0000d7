"""Attention, matrix products with weights, and hand-written norms."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quantport as qp
from support.quantized import Lambda, outline, snr

LATER = torch.ones(5, 5, dtype=torch.bool).triu(1)


def checked(function, shape, floor=27, **parts):
    """The outline of the quantized model, once it has proved right at another batch size."""
    torch.manual_seed(0)
    constants = {"w": torch.randn(8, 6), "b": torch.randn(6), "g": torch.rand(8) + 0.5}
    model, x = Lambda(function, later=LATER, **constants, **parts), torch.randn(16, *shape)
    quantized = qp.quantize(model, x)
    assert snr(model(x[:7]), quantized(x[:7])) > floor
    return outline(quantized)


def attend(x, key=None, **options):
    key = x if key is None else key
    return F.scaled_dot_product_attention(x * 0.5, key, key.tanh(), **options)


@pytest.mark.parametrize(
    ("function", "scores"),
    [
        (lambda m, x: attend(x, scale=0.2), "matmul | mul | softmax |"),
        (lambda m, x: attend(x, x[:, :2], enable_gqa=True), "matmul | mul | softmax |"),
        (lambda m, x: attend(x, is_causal=True), "masked_fill softmax |"),
        (lambda m, x: attend(x, attn_mask=~m.later), "masked_fill softmax |"),
        (lambda m, x: attend(x, attn_mask=m.later * -1e9), "| add softmax |"),
        (lambda m, x: x[..., :5].masked_fill(m.later, -1e4).softmax(-1), "| masked_fill softmax |"),
        (lambda m, x: (x + m.g).softmax(-1), "| add | softmax |"),
    ],
)
def test_attention_is_calibrated_inside_and_masks_are_not_rounded(function, scores):
    assert scores in checked(function, (4, 5, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.layer(x),
        lambda m, x: m.layer(x, m.later),
        lambda m, x: m.layer.self_attn(x, x, x, attn_mask=m.later)[0],
        lambda m, x: m.layer.self_attn(x, x.sin(), x.cos())[0],
    ],
)
def test_pytorchs_own_layers(function):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert " softmax | " in checked(function, (5, 8), floor=25, layer=layer)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda m, x: x @ m.w, "linear"),
        (lambda m, x: m.w.T @ x.mT, "linear"),
        (lambda m, x: torch.addmm(m.b, x[:, 0], m.w), "linear"),
        (lambda m, x: torch.einsum("...i,io->...o", x, m.w), "linear"),
        (lambda m, x: torch.einsum("ihd,bti->bhtd", m.w.view(8, 2, 3), x), "linear"),
        (lambda m, x: torch.einsum("bti,i", x, m.g), "linear"),
        (lambda m, x: torch.einsum("bid,bjd->bji", x, x.tanh()), "matmul"),
        (lambda m, x: x @ m.w[None], "matmul"),
    ],
)
def test_matrix_products(function, operator):
    assert f"{operator} |" in checked(function, (5, 8))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.g * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.3)), "| rms_norm |"),
        (lambda m, x: x / (x * x).mean(2, keepdim=True).sqrt(), "| rms_norm |"),
        (
            lambda m, x: (d := x - x.mean(1, True)) / (d.square().mean(1, True) + 1e-6).sqrt(),
            "| mean | sub | transpose | rms_norm | transpose |",
        ),
        (
            lambda m, x: x * (x.pow(4).mean(-1, True) + 9).rsqrt(),
            "| pow | mean | add rsqrt | mul |",
        ),
    ],
)
def test_hand_written_norms(function, expected):
    assert checked(function, (5, 8)) == expected
