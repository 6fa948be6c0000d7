"""What users pickled with an earlier release still loads."""

import inspect
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import quantport as qp

# Written by quantport 0.1.0 with torch.save: a Quantizer with these options, an int8 observer that
# saw -1 and 4.1, and an observer of tokens.
SAVED = Path(__file__).with_name("saved_by_0.1.0.pt")
OPTIONS = {
    "overrides": {"0": "a16w8", nn.Conv1d: "8da4w"},
    "ranges": "least-error",
    "group_size": 16,
}


def test_a_quantizer_and_its_observers():
    saved, x = torch.load(SAVED, weights_only=False), torch.randn(8, 4)
    program = torch.export.export(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), (x,))

    def results(quantizer):
        prepared = prepare_pt2e(program.module(), quantizer)
        prepared(x)
        return convert_pt2e(prepared)(x)

    assert type(saved["quantizer"]) is qp.Quantizer
    assert torch.equal(results(saved["quantizer"]), results(qp.Quantizer("a8w4", **OPTIONS)))
    scale, zero_point = saved["observer"].calculate_qparams()
    assert (scale.item(), zero_point.item()) == (pytest.approx(0.02), -78)
    torch.testing.assert_close(saved["tokens"](x), x, atol=0.02, rtol=0)
    with pytest.raises(TypeError, match="built-in"):  # the old name has no file of its own
        inspect.getfile(sys.modules["quantport.quantization.schemes"])
