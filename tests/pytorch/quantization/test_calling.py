"""Models whose inputs are nested, optional or named, and models that mask."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantport as qp
from support.lowering import Lambda


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.1)


class Optional(nn.Module):
    def forward(self, x, gain=None, offset=None, labels=None, *, extra=None):
        assert gain is None
        assert labels is None
        return {"y": x + offset - (0 if extra is None else extra)}


def test_optional_inputs_after_one_that_is_left_out():
    x, offset, extra = torch.randn(3, 4, 5)
    named = {"extra": extra, "offset": offset}
    sample = {**named, "labels": torch.arange(4), "x": x}
    quantized = qp.quantize(Optional(), [sample])
    artifact = qp.compile(quantized, (x, offset, extra), target="reference")
    for version in (quantized, artifact):
        assert_near(version(x, **named), Optional()(x, **named))
    assert artifact.verify([sample]).ok
    with pytest.raises(qp.QuantportError, match="it takes: offset, extra"):
        artifact(x, gain=offset, extra=extra)
    assert_near(qp.quantize(Optional(), [(x, None, offset)])(x, offset=offset)["y"], x + offset)


def test_a_state_that_is_a_tuple():
    model = nn.LSTM(3, 4, batch_first=True).eval()
    inputs = torch.randn(2, 5, 3), (torch.rand(1, 2, 4), torch.rand(1, 2, 4))
    artifact = qp.compile(qp.quantize(model, [inputs]), inputs, target="reference")
    assert_near(artifact(*inputs), model(*inputs))
    assert artifact.verify([inputs]).ok


def test_a_dict_input_is_read_by_its_keys():
    model = Lambda(lambda given: given["a"] - given["b"])
    a, b = torch.randn(2, 3, 4)
    inputs = ({"a": a, "b": b},)
    artifact = qp.compile(qp.quantize(model, [inputs]), inputs, target="reference")
    assert_near(artifact({"b": b, "a": a}), a - b)


def test_a_huge_fill_leaves_the_range_to_the_data():
    def forward(x, mask):
        logits = x.masked_fill(mask, -1e9)
        return logits, logits.log_softmax(-1)

    x, mask = torch.randn(4, 6), torch.eye(4, 6).bool()
    quantized = qp.quantize(Lambda(forward), [(x, mask)])
    for actual, expected in zip(quantized(x, mask), forward(x, mask), strict=True):
        assert_near(actual[~mask], expected[~mask])


@pytest.mark.parametrize("target", ["reference", "onnx", "executorch"])
def test_attention_with_a_row_that_sees_nothing(target):
    model = Lambda(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    inputs = torch.randn(1, 3, 4), torch.ones(3, 3).tril(-1).bool()
    artifact = qp.compile(qp.quantize(model, [inputs]), inputs, target=target)
    assert_near(artifact(*inputs), model(*inputs))


def test_an_einsum_that_broadcasts_along_its_sum():
    model = Lambda(lambda x, y: torch.einsum("ij,kj->ik", x, y))
    inputs = torch.rand(3, 4), torch.rand(3, 1)
    assert_near(qp.quantize(model, [inputs])(*inputs), model(*inputs))
