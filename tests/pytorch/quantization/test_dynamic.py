"""The scheme `8da4w`."""

import io

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import quantport as qp
from support.quantized import Lambda, calls, integers, snr


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def groups(module):
    return calls(module, "dequantize_per_channel_group")


@pytest.mark.parametrize(
    ("features", "wanted", "size"),
    [(64, 32, 32), (4, 32, 4), (40, 32, 20), (74, 32, 74), (12, 4, 4)],
)
def test_groups_fit_the_row(features, wanted, size):
    model, x = nn.Linear(features, 6, bias=False), torch.randn(3, 5, features)
    quantized = qp.quantize(model, x, "8da4w", group_size=wanted)
    codes, scales = integers(quantized, *groups(quantized))
    assert scales.shape == (6, features // size) and codes.min() >= -8 and codes.max() <= 7
    weight = codes * scales.repeat_interleave(size, 1)
    assert snr(model.weight, weight) > 21
    loud = x * torch.logspace(-3, 3, 5)[:, None]  # each token has a scale of its own
    for token in range(5):
        assert 38 < snr(loud[:, token] @ weight.T, quantized(loud)[:, token]) < 70


def test_embeddings_and_convolutions_get_int8_weights_and_the_result_saves():
    parts = {"embed": nn.Embedding(50, 16), "conv": nn.Conv1d(7, 7, 1), "one": nn.Linear(1, 2)}
    model = Lambda(
        lambda m, x: m.one((m.conv(m.embed(x)) @ m.w)[..., None]), **parts, w=torch.randn(16, 8)
    )
    ids = torch.randint(50, (4, 7))
    quantized = qp.quantize(model, ids, "8da4w")
    assert (len(groups(quantized)), len(calls(quantized, "dequantize_per_channel"))) == (1, 3)
    assert not calls(quantized, "quantize_per_tensor") and "w" not in quantized.state_dict()
    file = io.BytesIO()
    torch.export.save(torch.export.export(quantized, (ids,)), file)
    assert snr(model(ids), torch.export.load(file).module()(ids)) > 20


@pytest.mark.parametrize(("scheme", "other"), [("8da4w", "a8w8"), ("a8w8", "8da4w")])
def test_it_mixes_with_static_schemes(scheme, other):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(16, 8)
    quantized = qp.quantize(model, x, scheme, overrides={"2": other})
    assert len(groups(quantized)) == len(calls(quantized, "dequantize_per_token")) == 1
    assert snr(model(x), quantized(x)) > 22


def test_training_rounds_as_the_converted_model_does():
    model, x = nn.Linear(64, 8), torch.randn(16, 64)
    prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), qp.Quantizer("8da4w"))
    simulated = prepared(x)
    simulated.sum().backward()
    assert prepared.weight.grad.all()
    assert snr(model(x), simulated) < 35 < 90 < snr(simulated, convert_pt2e(prepared)(x))
