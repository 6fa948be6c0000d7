"""How inputs and outputs look from the device."""

import pytest
import torch
from torch import nn

import quantport as qp
from support.lowering import rounded, traced


def compiled(function, *inputs, target="c"):
    return qp.compile(traced(function, inputs), inputs, target=target)


def test_quantized_ends_are_integers_in_the_models_order():
    def forward(x, y):
        x, y = rounded(x, 0.5, 3), rounded(y, 0.25, 0, torch.int16)
        return {"second": y, "both": (rounded(x.T, 0.125, -1), x.argmax(1))}

    x, y = torch.randn(2, 3), torch.randn(4)
    artifact = compiled(forward, x, y)
    views = [(s.shape, s.dtype, s.scale, s.zero_point) for s in artifact.inputs + artifact.outputs]
    assert views == [
        ((2, 3), torch.int8, 0.5, 3),
        ((4,), torch.int16, 0.25, 0),
        ((4,), torch.int16, 0.25, 0),
        ((3, 2), torch.int8, 0.125, -1),
        ((2,), torch.int32, None, None),
    ]
    torch.testing.assert_close(artifact(x, y), forward(x, y), rtol=0, atol=0)


def test_an_input_read_on_two_scales_stays_float():
    def forward(x):
        return rounded(x, 0.1), rounded(x, 0.03)

    artifact = compiled(forward, x := torch.randn(50))
    assert artifact.inputs[0].dtype == torch.float32
    torch.testing.assert_close(artifact(x), forward(x), rtol=0, atol=0)


def test_integer_inputs_and_outputs():
    table = nn.Embedding(300, 4).requires_grad_(False)

    def forward(image, tokens, rows, mask):
        picked = rounded(table(tokens), 0.03)
        return image // 2, picked, picked[0].argmin(), picked[0][rows], ~mask

    image, tokens = torch.arange(256, dtype=torch.uint8), torch.randint(300, (2, 3))
    inputs = image, tokens, torch.tensor([-1, 0]), torch.tensor([True, False])
    artifact = compiled(forward, *inputs)
    assert [spec.dtype for spec in artifact.inputs] == [
        torch.uint8,
        torch.int32,
        torch.int32,
        torch.uint8,
    ]
    torch.testing.assert_close(artifact(*inputs), forward(*inputs), rtol=0, atol=0)


def test_unused_inputs_and_constant_outputs():
    artifact = compiled(lambda x, y: (rounded(x, 0.5), torch.ones(2)), torch.ones(3), torch.ones(1))
    assert [y.tolist() for y in artifact(torch.ones(3), torch.ones(1))] == [[1, 1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), "takes 1 input"),
        ((torch.ones(2, 3),), r"compiled for \(1, 3\)"),
        ((torch.ones(1, 3, dtype=torch.int8),), "Pass floats"),
        ((torch.full((1, 3), torch.nan),), "NaN"),
    ],
)
def test_bad_calls(inputs, message):
    artifact = compiled(lambda x: rounded(x, 0.5), torch.ones(1, 3), target="reference")
    with pytest.raises(qp.QuantportError, match=message):
        artifact(*inputs)
