"""Each rule, over random shapes and options, stays within a step of PyTorch."""

from functools import partial
from random import choice, randint, sample

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantport as qp
from support.lowering import assert_lowered, draw, int8_weight, qparams_of, rounded, traced

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
widths = pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=["a8", "a16"])
ACTIVATIONS = [
    lambda x: x,
    F.relu,
    F.relu6,
    lambda x: x.clamp(-0.3, 0.8),
    lambda x: x.clamp(min=0.1),
    lambda x: x.clamp_max(0.5),
    F.hardtanh,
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


@pytest.mark.quick("1-a8", "2-a16")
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
def test_batch_and_instance_norm(dtype):
    def case(kind, *sizes):
        norm = kind(5, eps=choice([1e-5, 0.1]), affine=choice([True, False])).eval()
        for tensor in (*norm.parameters(), norm.running_mean):
            nn.init.normal_(tensor)
        nn.init.uniform_(norm.running_var, 0.01, 3)
        return norm, [draw(2, 5, *sizes)]

    kinds = [(nn.BatchNorm1d,), (nn.BatchNorm1d, 7), (nn.BatchNorm2d, 3, 4)]
    others = [
        norm_case(nn.InstanceNorm2d(3, affine=True), 2, 3, 5, 4),
        norm_case(nn.InstanceNorm1d(3, track_running_stats=True), 2, 3, 5),
        norm_case(nn.BatchNorm1d(3, track_running_stats=False), 2, 3, 5),
    ]
    assert_lowered([case(*kind) for kind in kinds * 2] + others, dtype)


@widths
def test_arithmetic(dtype):
    row, column = torch.randn(6), torch.rand(4, 1) + 0.5
    binary = [
        torch.add,
        torch.sub,
        torch.mul,
        lambda x, y: torch.add(x, y, alpha=-2.5),
        lambda x, y: F.relu(x + y),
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


@widths
def test_calls_in_place(dtype):
    """These are kept apart, since one such call makes a whole graph slow to capture."""
    kernel, matrix = int8_weight(torch.randn(3, 2, 3)), int8_weight(torch.randn(4, 9))
    activations = [
        partial(F.relu, inplace=True),
        partial(F.relu6, inplace=True),
        partial(F.hardtanh, inplace=True),
        lambda x: x.clamp_(min=0.1),
    ]
    functions = [
        *activations,
        lambda x: activations[1](F.conv1d(x, kernel())),
        lambda x: F.linear(x, matrix()).clamp_(min=0.1),
        lambda x: F.dropout(x, training=False),
    ]
    cases = [(f, [draw(8, 2, 9)]) for f in functions]
    cases += [(lambda x, y: x.add_(y).relu_(), [draw(3, 4, 6), draw(4, n)]) for n in (6, 1)]
    assert_lowered(cases, dtype)


def test_assignment_to_slices():
    def overwritten(x):
        y = x.clone()
        y[:, 1:3] = x[:, :2]
        y[..., -1] = x[..., 0]
        return y

    assert_lowered([(overwritten, [draw(1, 8, 4, 6)])], steps=0)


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


@pytest.mark.quick("max-a8", "avg-a8", "avg-a16")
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
    ]
    assert_lowered([(f, [draw(2, 3, 4, 5)]) for f in functions])


def test_unsigned_codes():
    assert_lowered([random_convolution(2), (torch.add, [draw(9), draw(9)])], torch.uint8)


@pytest.mark.quick("1-a16", "2-a8")
@widths
@pytest.mark.parametrize("dims", [1, 2])
def test_transposed_convolution(dims, dtype):
    def case():
        groups = choice([1, 1, 2, 3])
        inputs, outputs = groups * randint(1, 3), randint(1, 3)
        stride, dilation, padding = some(dims, 1, 3), some(dims, 1, 2), some(dims, 0, 2)
        extra = [randint(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True)]
        weight = int8_weight(torch.randn(inputs, outputs, *some(dims, 1, 4)), axis=1)
        options = (torch.randn(groups * outputs), stride, padding, extra, groups, dilation)
        convolve = [F.conv_transpose1d, F.conv_transpose2d][dims - 1]
        x = draw(*batch(), inputs, *some(dims, 5, 7))
        return lambda x: convolve(x, weight(), *options).relu(), [x]

    assert_lowered([case() for _ in range(14)], dtype)


@widths
def test_matmul(dtype):
    shapes = [((3, 5), (5, 2)), ((2, 3, 4, 9), (2, 3, 9, 5)), ((2, 1, 4, 6), (3, 6, 1))]
    shapes += [((7,), (2, 7, 3)), ((2, 3, 7), (7,)), ((40,), (40, 4))]
    weight, bias = int8_weight(torch.randn(6, 5), axis=1), torch.randn(5)
    cases = [(torch.matmul, [draw(*left), draw(*right)]) for left, right in shapes]
    cases += [
        (lambda x: x @ weight(), [draw(2, 3, 6)]),
        (lambda x: torch.addmm(bias, x, weight()), [draw(3, 6)]),
        (lambda x, y: torch.einsum("bik,bjk->bij", x, y), [draw(2, 3, 4), draw(2, 5, 4)]),
    ]
    assert_lowered(cases, dtype)


def norm_case(norm, *shape, gain=1):
    for tensor in norm.parameters():
        nn.init.normal_(tensor)
    rows = torch.logspace(0, -1.5, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return norm.eval(), [draw(*shape) * rows * gain]


@widths
def test_norms(dtype):
    cases = [
        norm_case(nn.LayerNorm(16), 6, 16),
        norm_case(nn.LayerNorm(700), 3, 700),
        norm_case(nn.LayerNorm(2), 9, 2),
        norm_case(nn.LayerNorm((3, 5), eps=0.3, elementwise_affine=False), 4, 3, 5),
        norm_case(nn.LayerNorm(9, bias=False), 4, 9, gain=1e-4),
        norm_case(nn.RMSNorm(24), 5, 2, 24),
        norm_case(nn.RMSNorm(7, eps=1e-2), 5, 7),
        norm_case(nn.GroupNorm(2, 6), 2, 6, 11, 9),
        norm_case(nn.GroupNorm(1, 4), 3, 4, 10),
    ]
    assert_lowered(cases, dtype)


@widths
def test_masked_and_log_softmax(dtype):
    future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    additive = torch.zeros(6, 6).masked_fill(future, -torch.inf)
    functions = [
        lambda x: x.masked_fill(future, -torch.inf).softmax(-1),
        lambda x: torch.where(~future, x / 4, -1e9).softmax(-1),
        lambda x: (x * 0.35 + additive).softmax(-1),
        lambda x: x.log_softmax(-1),
        lambda x: (x * 20).log_softmax(1),
    ]
    assert_lowered([(f, [draw(2, 6, 6)]) for f in functions], dtype)


@widths
def test_reductions(dtype):
    functions = [
        torch.sum,
        torch.max,
        lambda x: x.sum((0, 2)),
        lambda x: x.amax((1, 2), keepdim=True),
        lambda x: x.amin(0),
        lambda x: x.min(1).values,
        lambda x: x.var(-1),
        lambda x: x.std((0, 2), correction=0),
        lambda x: x.norm(dim=1),
        lambda x: x.logsumexp((0, 2)),
        lambda x: x.cumsum(1),
        lambda x: x.gather(1, x.argmax(1, keepdim=True)),
        lambda x: torch.where((x > 0).any(2), x[..., 0], x[..., 1]),
        lambda x: torch.where((x < 1).all(2), x[..., 0], x[..., 1]),
    ]
    assert_lowered([(f, [draw(3, 4, 9)]) for f in functions], dtype)


@widths
def test_selection_and_division(dtype):
    mask, prelu = torch.rand(4, 5) > 0.5, nn.PReLU(4)
    nn.init.normal_(prelu.weight)
    functions = [torch.maximum, torch.minimum, lambda x, y: torch.where(mask, x, y)]
    cases = [(f, [draw(2, 4, 5), draw(4, 5)]) for f in functions]
    cases += [(prelu, [draw(2, 4, 5)]), (lambda x: x.masked_fill(mask, 0.25), [draw(2, 4, 5)])]
    divisor = (torch.rand(4, 1) + 0.5) * torch.tensor([[1], [-1], [1], [-1]])
    assert_lowered([*cases, (torch.div, [draw(2, 4, 5), divisor])], dtype)


@widths
def test_resize(dtype):
    def case(mode, dims=2, **options):
        size = choice([{"size": some(dims, 2, 13)}, {"scale_factor": choice([0.5, 1.7, 2, 3])}])
        return partial(F.interpolate, mode=mode, **size, **options), [draw(1, 2, *some(dims, 4, 7))]

    cases = [case(mode, dims) for mode in ("nearest", "nearest-exact") for dims in (1, 2)]
    for corners in (True, False):
        cases += [case(mode, align_corners=corners) for mode in ("bilinear", "bilinear", "bicubic")]
        cases += [case("linear", 1, align_corners=corners)]
    assert_lowered([*cases, case("bilinear", antialias=True)], dtype)


def test_fixed_patterns():
    picks = torch.tensor([3, 0, -1])

    functions = [
        partial(F.pixel_shuffle, upscale_factor=2),
        partial(F.pixel_unshuffle, downscale_factor=2),
        partial(F.channel_shuffle, groups=2),
        lambda x: x.flip(1, 3).roll(2, 2),
        lambda x: x[:, :1].expand(2, 1, 3, 4, 6),
        lambda x: x.repeat(2, 1, 1, 2),
        lambda x: x.repeat_interleave(2, dim=1),
        lambda x: x[:, :, picks],
        lambda x: x[:, picks, picks],
        lambda x: x.unfold(3, 3, 2),
        lambda x: torch.cat(x.unbind(1)[1:3]),
    ]
    assert_lowered([(f, [draw(1, 8, 4, 6)]) for f in functions], steps=0)


def test_asymmetric_weights():
    weight = torch.randn(4, 2, 3) + 1
    *qparams, _ = qparams_of(weight, torch.int8)
    cases = [
        (lambda x: F.conv1d(x, rounded(weight, *qparams), padding=1, groups=2), [draw(1, 4, 9)]),
        (lambda x: F.linear(x, rounded(weight.flatten(1), *qparams)), [draw(5, 6)]),
    ]
    assert_lowered(cases)


def test_sixteen_bits_with_a_zero_point():
    weight = int8_weight(torch.randn(4, 3, 3))
    cases = [(f, [draw(2, 5, 5), draw(2, 5, 5)]) for f in (torch.matmul, torch.add)]
    cases += [(f, [draw(2, 3, 8)]) for f in (partial(F.softmax, dim=-1), F.relu)]
    assert_lowered(cases, torch.uint16, target="c")
    # These first move their input to a symmetric scale, which has up to half the resolution.
    sums = (lambda x: F.conv1d(x, weight(), padding=1), lambda x: x.mean(-1))
    assert_lowered([(f, [draw(2, 3, 8)]) for f in sums], torch.uint16, steps=4, target="c")


def test_masks_given_at_run_time():
    future = torch.full((6, 6), -torch.inf).triu(1)

    def forward(x, padding):
        mask = torch.zeros(2, 6).masked_fill(padding, -torch.inf)[:, None]
        return rounded((rounded(x, 0.05) / 2 + mask + future).softmax(-1), 1 / 255, -128)

    inputs = torch.randn(2, 6, 6), torch.arange(6) >= torch.tensor([[2], [5]])
    artifact = qp.compile(traced(forward, inputs), inputs, target="reference", integer_only=True)
    torch.testing.assert_close(artifact(*inputs), forward(*inputs), rtol=0, atol=1.01 / 255)


def test_a_sum_far_finer_than_its_terms_is_named_as_float():
    def forward(x, y):
        return rounded(rounded(x, 1e4) + rounded(y, 1e-3), 1e-3)

    inputs = torch.zeros(50), torch.randn(50) / 30
    artifact = qp.compile(traced(forward, inputs), inputs, target="reference")
    assert list(artifact.report().float_layers) == ["add"]
    assert torch.equal(artifact(*inputs), forward(*inputs))
