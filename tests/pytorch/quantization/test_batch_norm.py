import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import quantport as qp
from support.quantized import Lambda, outline, snr


def uneven(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.running_mean.normal_(std=0.3)
            norm.running_var.uniform_(0.3, 3)
            if norm.affine:
                nn.init.uniform_(norm.weight, -1.5, 1.5)
                nn.init.normal_(norm.bias, std=0.3)
    return model.eval()


def shared():
    conv = nn.Conv2d(4, 4, 3, padding=1)
    return nn.Sequential(conv, nn.BatchNorm2d(4), conv, nn.BatchNorm2d(4))


def tied():
    first, second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
    second.weight = first.weight
    return nn.Sequential(first, nn.BatchNorm2d(4), second)


def branching():
    parts = {"conv": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4)}
    return Lambda(lambda m, x: m.norm(y := m.conv(x)) + y, **parts)


def pair(layer, norm):
    return nn.Sequential(layer, norm)


IMAGE = (4, 5, 5)
CASES = {
    "eps": (lambda: pair(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6, eps=0.7)), IMAGE, "| conv2d |"),
    "no bias, no affine part": (
        lambda: pair(nn.Conv1d(4, 6, 3, groups=2, bias=False), nn.BatchNorm1d(6, affine=False)),
        (4, 9),
        "| conv1d |",
    ),
    "grouped transposed": (
        lambda: pair(nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.BatchNorm2d(6)),
        IMAGE,
        "| conv_transpose2d |",
    ),
    "two norms": (
        lambda: pair(pair(nn.Linear(4, 6), nn.BatchNorm1d(6)), nn.BatchNorm1d(6)),
        (4,),
        "| linear |",
    ),
    "other axis": (
        lambda: pair(nn.Linear(4, 6), nn.BatchNorm1d(6)),
        (6, 4),
        "| linear | mul add |",
    ),
    "first": (lambda: pair(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)), IMAGE, "| mul add | conv2d |"),
    "shared": (shared, IMAGE, "| conv2d | mul add | conv2d | mul add |"),
    "unused": (
        lambda: Lambda(lambda m, x: m.fc(m.fc(x)), fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)),
        (4,),
        "| linear | linear |",
    ),
    "tied": (tied, IMAGE, "| conv2d | mul add | conv2d |"),
    "branching": (branching, IMAGE, "| conv2d | mul add | add |"),
}


def prepared_for(model, x, prepare, transform=False):
    module, quantizer = torch.export.export(model, (x,)).module(), qp.Quantizer()
    prepared = prepare(
        quantizer.transform_for_annotation(module) if transform else module, quantizer
    )
    prepared(x)
    return prepared


def through_training(model, x):
    prepared = prepared_for(model.train(), x, prepare_qat_pt2e)
    model.eval()
    return convert_pt2e(prepared)


@pytest.mark.parametrize("route", [qp.quantize, through_training])
@pytest.mark.parametrize("case", CASES)
def test_norms_are_folded_only_where_that_is_valid(case, route):
    torch.manual_seed(0)
    build, shape, expected = CASES[case]
    model, x = uneven(build()), torch.randn(32, *shape)
    ideal = model(x)
    quantized = route(model, x)
    assert outline(quantized) == expected
    assert snr(ideal, quantized(x)) > 27
    assert torch.equal(model(x), ideal)


def test_a_norm_without_running_statistics_stays_a_norm():
    model = pair(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6, track_running_stats=False)).eval()
    x = torch.randn(8, *IMAGE)
    quantized = qp.quantize(model, x)
    assert outline(quantized) == "| conv2d | native_batch_norm getitem |"
    assert snr(model(x), quantized(x)) > 30


def test_prepare_pt2e_may_fold_a_plain_norm():
    model, x = uneven(CASES["eps"][0]()), torch.randn(8, *IMAGE)
    ideal = model(x)
    assert snr(ideal, convert_pt2e(prepared_for(model, x, prepare_pt2e))(x)) > 30


def test_wrong_folding_by_prepare_pt2e_is_not_silent_and_the_advice_works():
    torch.manual_seed(0)
    x = torch.randn(8, *IMAGE)
    with pytest.raises(qp.QuantportError, match="transform_for_annotation"):
        prepared_for(uneven(shared()), x, prepare_pt2e)
    with pytest.warns(UserWarning, match="transform_for_annotation"):
        prepared_for(uneven(branching()), x, prepare_pt2e)
    model = uneven(shared())
    quantized = convert_pt2e(prepared_for(model, x, prepare_pt2e, transform=True))
    assert snr(model(x), quantized(x)) > 27
