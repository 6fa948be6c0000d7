"""Each rule, over random shapes and options, stays within a step of PyTorch."""

from functools import partial
from random import choice, randint, sample

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.lowering import assert_lowered, draw, int8_weight

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
widths = pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=["a8", "a16"])
ACTIVATIONS = [
    lambda x: x,
    F.relu,
    F.relu6,
    partial(F.relu, inplace=True),
    partial(F.relu6, inplace=True),
    lambda x: x.clamp(-0.3, 0.8),
    lambda x: x.clamp_(min=0.1),
    lambda x: x.clamp_max(0.5),
    partial(F.hardtanh, inplace=True),
]


def some(count, low, high):
    return [randint(low, high) for _ in range(count)]


def batch():
    return choice([[], [1], [1], [2]])


def random_convolution(dims):
    groups = choice([1, 1, 2, 3, 5])
    inputs, outputs = (groups * n for n in some(2, 1, 3))
    kernel, stride, dilation = some(dims, 1, 4), some(dims, 1, 3), some(dims, 1, 2)
    padding = choice([some(dims, 0, 3), some(dims, 0, 1), "valid", "same"])
    stride = 1 if padding == "same" else stride
    weight = int8_weight(torch.randn(outputs, inputs // groups, *kernel))
    bias, activation = choice([None, torch.randn(outputs)]), choice(ACTIVATIONS)
    convolve = [F.conv1d, F.conv2d][dims - 1]
    x = draw(*batch(), inputs, *some(dims, 7, 11))
    return lambda x: activation(convolve(x, weight(), bias, stride, padding, dilation, groups)), [x]


@widths
@pytest.mark.parametrize("dims", [1, 2])
def test_convolution(dims, dtype):
    assert_lowered([random_convolution(dims) for _ in range(16)], dtype)


@widths
def test_linear(dtype):
    def case(rank):
        outputs, features = some(2, 1, 40)
        weight, bias = int8_weight(torch.randn(outputs, features)), torch.randn(outputs)
        activation = choice(ACTIVATIONS)
        return lambda x: activation(F.linear(x, weight(), bias)), [
            draw(*some(rank, 1, 4), features)
        ]

    assert_lowered([case(rank) for rank in (0, 1, 1, 2, 2, 3)], dtype)


def test_bias_that_would_overflow_the_accumulator():
    weight = int8_weight(torch.randn(3, 8) * torch.tensor([[1.0], [1e-9], [1.0]]))
    bias = torch.tensor([0.1, 2.0, -0.1])
    assert_lowered([(lambda x: F.linear(x, weight(), bias), [torch.randn(4, 8) / 10])])


@widths
def test_batch_norm(dtype):
    def case(kind, *sizes):
        norm = kind(5, eps=choice([1e-5, 0.1]), affine=choice([True, False])).eval()
        for tensor in (*norm.parameters(), norm.running_mean):
            nn.init.normal_(tensor)
        nn.init.uniform_(norm.running_var, 0.01, 3)
        return norm, [draw(2, 5, *sizes)]

    kinds = [(nn.BatchNorm1d,), (nn.BatchNorm1d, 7), (nn.BatchNorm2d, 3, 4)]
    assert_lowered([case(*kind) for kind in kinds * 2], dtype)


@widths
def test_arithmetic(dtype):
    row, column = torch.randn(6), torch.rand(4, 1) + 0.5
    binary = [
        torch.add,
        torch.sub,
        torch.mul,
        lambda x, y: torch.add(x, y, alpha=-2.5),
        lambda x, y: F.relu(x + y),
        lambda x, y: x.add_(y).relu_(),
        lambda x, y: (x + y + row) * column,
    ]
    unary = [
        lambda x: x + row,
        lambda x: column - x,
        lambda x: x * row,
        lambda x: (x / 255 - row) / column,
        lambda x: x + 1.5,
        lambda x: 1 - x,
        lambda x: x + x,
        lambda x: x[:, :1, :1] + row,
    ]
    cases = [(f, [draw(3, 4, 6), draw(*shape)]) for f in binary for shape in ((3, 4, 6), (4, 1))]
    assert_lowered(cases + [(f, [draw(3, 4, 6)]) for f in unary], dtype)


@widths
def test_activations_alone(dtype):
    assert_lowered([(f, [draw(300)]) for f in ACTIVATIONS], dtype)


def test_any_pointwise_chain_is_a_table():
    functions = [
        torch.sigmoid,
        F.gelu,
        F.hardswish,
        F.logsigmoid,
        F.selu,
        lambda x: x * torch.tanh(F.softplus(x)),
        lambda x: torch.where(x > 0.5, x.abs().sqrt(), -x),
    ]
    assert_lowered([(f, [draw(2, 300)]) for f in functions], steps=0)


def random_pool(dims, kind):
    kernel = some(dims, 1, 4)
    options = {
        "stride": choice([None, some(dims, 1, 3)]),
        "padding": [randint(0, size // 2) for size in kernel],
        "ceil_mode": choice([True, False]),
    }
    if kind == "max":
        options["dilation"] = some(dims, 1, 2)
    else:
        options["count_include_pad"] = choice([True, False])
        options |= {"divisor_override": choice([None, None, 3])} if dims == 2 else {}
    pool = partial(getattr(F, f"{kind}_pool{dims}d"), kernel_size=kernel, **options)
    return pool, [draw(*batch(), 3, *some(dims, 7, 12))]


@widths
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pooling(kind, dtype):
    assert_lowered([random_pool(dims, kind) for dims in (1, 2, 2) * 8], dtype)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_adaptive_pooling(kind):
    def case(dims):
        pool = partial(getattr(F, f"adaptive_{kind}_pool{dims}d"), output_size=some(dims, 1, 6))
        return pool, [draw(*batch(), 3, *some(dims, 4, 12))]

    assert_lowered([case(dims) for dims in (1, 2, 2) * 5])


@widths
def test_mean(dtype):
    def case(rank):
        axes, keep = sample(range(-rank, 0), randint(1, rank)), choice([True, False])
        return lambda x: x.mean(axes, keep), [draw(*some(rank, 1, 6))]

    fixed = [(torch.mean, [draw(3, 4)]), (lambda x: x.mean((2, 3)), [draw(2, 3, 9, 7)])]
    assert_lowered(fixed + [case(rank) for rank in (1, 2, 3, 3, 4, 4, 4)], dtype)


@widths
def test_softmax(dtype):
    shapes = [((5, 10), -1), ((2, 7, 3, 4), 1), ((3, 1000), 1), ((4, 1), 1), ((9, 2), 0)]
    cases = [(partial(F.softmax, dim=axis), [draw(*shape)]) for shape, axis in shapes * 2]
    assert_lowered(cases, dtype)


def test_padding():
    def case(mode, low, value=None):
        return partial(F.pad, pad=some(4, low, 3), mode=mode, value=value), [draw(1, 2, 6, 7)]

    cases = [case(mode, 0) for mode in ("constant", "reflect", "replicate", "circular")]
    cases += [case("constant", -2, value) for value in (0.0, 0.37, -50.0)]
    cases += [(partial(F.pad, pad=(0, 0, 0, 0, 1, 2)), [draw(1, 2, 3, 3)])]
    assert_lowered(cases)


def test_movement():
    functions = [
        lambda x: x.reshape(6, -1),
        lambda x: x.flatten(1),
        lambda x: x.permute(2, 0, -1, 1).reshape(4, 30),
        lambda x: x.transpose(1, 3).contiguous().unsqueeze(0).squeeze(),
        lambda x: x.flatten(2).mT.unflatten(1, (4, 5)),
        lambda x: x[:, 1:, ::2, -1],
        lambda x: torch.cat(x.chunk(2, dim=3)[::-1], dim=-1),
        lambda x: torch.stack([x[0], x[1].relu()], dim=2),
        lambda x: F.dropout(x, training=False),
    ]
    assert_lowered([(f, [draw(2, 3, 4, 5)]) for f in functions])


def test_unsigned_codes():
    assert_lowered([random_convolution(2), (torch.add, [draw(9), draw(9)])], torch.uint8)
