"""Uses of common operators that are easy to get wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantport as qp
from quantport.lowering.qparams import QParams
from support.lowering import Lambda, assert_lowered, rounded, traced


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same(function, *inputs, atol=0.0, target="reference", **options):
    artifact = qp.compile(traced(function, inputs), inputs, target=target, **options)
    torch.testing.assert_close(artifact(*inputs), function(*inputs), rtol=0, atol=atol)


def written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def test_moving_and_blending():
    image, x, y = torch.randn(2, 3, 2, 2), torch.randn(3, 8), torch.randn(3, 8)
    assert_lowered(
        [
            # At these sizes float32 and float64 pick different neighbours.
            (lambda x: F.interpolate(x, 22), [torch.randn(1, 2, 26)]),
            (lambda x: F.interpolate(x, 37, mode="nearest-exact"), [torch.randn(1, 2, 48)]),
            (lambda x: x.contiguous(memory_format=torch.channels_last), [image]),
            (lambda x, y: written(x, (..., slice(1, None, 2)), y[:, ::2]), [x, y]),
            (lambda x, y: written(x, y[:, 0] < 0, 0.25), [x, y]),
            (lambda x, y: torch.lerp(x, y, 0.3), [x, y]),
        ]
    )


def test_float_corners():
    def forward(x, s):
        scalars = s.softmax(0), rounded(s, 0.1).log_softmax(0), s.cumsum(0), s.prod(0)
        whole = torch.zeros(3, 8, dtype=torch.int32).copy_(x * 3), x.sum(1, dtype=torch.int32)
        return scalars, whole, F.softplus(x, 1, 0.5), torch.addcmul(x, x, s)

    assert_same(forward, torch.randn(3, 8), torch.tensor(0.7), atol=1e-5)


@pytest.mark.parametrize("target", ["reference", "c"])
def test_narrow_integers_wrap_and_booleans_combine(target):
    def forward(a, b, n):
        p, q = a > 100, b > 100
        casts = n.to(torch.uint8), n.to(torch.int8), n.to(torch.int16)
        return casts, a + b, a - b, a * b, a < b, p & ~q, p | q, p ^ q, p + q, ~(a < b)

    a, b = torch.randint(256, (2, 64), dtype=torch.uint8)
    assert_same(
        forward, a, b, torch.randint(-99999, 99999, (64,)), target=target, integer_only=True
    )


def test_a_row_that_is_masked_whole_gets_pytorchs_weights():
    hidden = torch.tensor([[False] * 4, [True] * 4, [True, False] * 2])
    safe = torch.ops.aten._safe_softmax

    def forward(x, mask):
        x = rounded(x, 1 / 32)
        weights = [x.masked_fill(mask, -1e9).softmax(-1), safe(x.masked_fill(mask, -math.inf), 1)]
        for fill in (-1e4, -1e9, torch.finfo().min, -math.inf):
            weights += [safe(x + torch.where(each, fill, 0.0), -1) for each in (mask, hidden)]
        return [rounded(each, 1 / 255, -128) for each in weights]

    x = torch.randn(3, 4)
    assert_same(forward, x, hidden.clone(), atol=1.01 / 255, integer_only=True)
    assert_same(lambda x: safe(x.masked_fill(hidden, -math.inf), -1), x, atol=1e-6)


def test_long_chains_that_nothing_quantizes():
    def forward(x, mask):
        for _ in range(40):  # each step reads the last one twice
            x = torch.where(mask, x, x.T)
        for _ in range(350):
            x = x.T
        return x

    assert_same(forward, torch.randn(2, 2), torch.eye(2).bool())


def test_a_parameter_that_forward_changes_is_state():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Parameter(torch.zeros(2), requires_grad=False)

        def forward(self, x):
            return self.total.add_(x) * 2

    artifact = qp.compile(Total(), (torch.ones(2),), target="reference")
    assert [artifact(torch.ones(2))[0].item() for _ in range(3)] == [2, 4, 6]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, :0], "has no elements"),
        (lambda x: F.prelu(x, x[0]), "layer 'prelu'.*not supported"),
    ],
)
def test_refusals_name_the_layer(function, message):
    with pytest.raises(qp.QuantportError, match=message):
        qp.compile(Lambda(function), (torch.randn(3, 3),), target="reference")


def test_codes_below_their_type_move_up():
    qparams = QParams.spanning(-200, 50)
    assert (qparams.low, qparams.high, qparams.zero_point) == (-128, 122, 72)
