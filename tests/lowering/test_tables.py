"""Functions of an int16, on every code."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from quantport import ir
from quantport.lowering.qparams import QParams
from quantport.lowering.tables import CODES, int16_table

# The function, its input's range, and the most tables that it may take.
FUNCTIONS = {
    "sigmoid": (torch.sigmoid, 8, 1),
    "sigmoid over a wide range": (torch.sigmoid, 100, 1),
    "gelu": (F.gelu, 4, 1),
    "tanh": (torch.tanh, 8, 2),
    "hardswish": (F.hardswish, 8, 3),
    "leaky relu": (F.leaky_relu, 5, 1),
    "sqrt": (torch.sqrt, 4, 4),
    "log": (torch.log, 4, 5),
    "reciprocal": (torch.reciprocal, 4, 5),
    "sign": (torch.sign, 3, 2),
    "threshold": (lambda x: F.threshold(x, 0.7, -2.0), 3, 3),
    "floor": (torch.floor, 4, 10),
    "sine": (torch.sin, 10, 5),
    "constant": (torch.zeros_like, 1, 1),
}


def tabulated(name, low, high, zero_point=0):
    """The expression, and its error in steps for each code."""
    function, reach, _ = FUNCTIONS[name]
    values = function(torch.from_numpy(CODES * reach / 32767).float()).double().numpy()
    largest = np.abs(values[np.isfinite(values)]).max() or 1.0
    qparams = QParams.spanning(low, high, largest / (high - zero_point), zero_point)
    body = int16_table(values, qparams)(ir.operand(0, ir.INT16))
    codes = body.evaluate([CODES]).astype(int)
    assert low <= codes.min() <= codes.max() <= high
    return body, np.abs(codes - qparams.encode(values))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_two_steps_with_few_tables(name):
    body, errors = tabulated(name, -32767, 32767)
    assert errors.max() <= 2
    assert sum(expr.kind == "interpolate" for expr in body.walk()) <= FUNCTIONS[name][2]


@pytest.mark.parametrize("name", ["tanh", "sqrt", "sign"])
def test_other_output_types(name):
    assert tabulated(name, -128, 127, -20)[1].max() <= 1
    assert tabulated(name, -32768, 32767, -30000)[1].max() <= 2


def test_whole_numbers_stay_exact():
    values = np.floor(CODES / 5000)
    body = int16_table(values, QParams.spanning(*ir.limits(ir.INT32)))(ir.operand(0, ir.INT16))
    np.testing.assert_array_equal(body.evaluate([CODES]), values)
