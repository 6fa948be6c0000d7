"""Lowering as a reader of model files calls it: with NumPy alone, against float64 arithmetic."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from quantport import QuantportError, ir
from quantport.lowering import arithmetic, normalization, resampling, softmax
from quantport.lowering.boundary import Boundary
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.cells import CellWeights
from quantport.lowering.convolution import convolution
from quantport.lowering.matmul import linear, matmul
from quantport.lowering.qparams import QParams
from quantport.lowering.recurrent import recurrent
from quantport.lowering.resampling import resize
from quantport.lowering.tables import Tabulated
from quantport.lowering.values import Constant, QuantizedArray

widths = pytest.mark.parametrize("bits", [8, 16])


@pytest.fixture
def random():
    return np.random.default_rng(0)


def covering(real, bits):
    """Quantization parameters that just cover `real`. Only 8 bits have a zero point."""
    low, high = min(real.min(), 0), max(real.max(), 0)
    if bits == 16:
        return QParams.spanning(-32768, 32767, max(-low, high) / 32767)
    scale = (high - low) / 255
    return QParams.spanning(-128, 127, scale, -128 - round(low / scale))


def assert_lowered(lower, exact, x, bits, steps=0.7):
    """`lower(b, value)` computes in integers, within `steps` of the unrounded `exact(x)`."""
    before = covering(x, bits)
    codes = (np.rint(x / before.scale) + before.zero_point).clip(before.low, before.high)
    expected = exact((codes - before.zero_point) * before.scale)
    after = covering(expected, bits)

    boundary = Boundary()
    entry = LayerBuilder(boundary.graph, "x", x.shape, "input")
    b = LayerBuilder(boundary.graph, "layer", expected.shape, "Operator")
    result = lower(b, boundary.input(entry, ir.FLOAT32).rounded(b, before))
    boundary.output(b, result.rounded(b, after), ir.FLOAT32, "y")
    graph = boundary.finish()

    assert all(y.dtype != ir.FLOAT32 for node in graph.nodes for y in node.outputs)
    assert (graph.inputs[0].scale, graph.outputs[0].scale) == (before.scale, after.scale)
    (actual,) = ir.Interpreter(graph).run([codes.astype(before.dtype)])
    assert actual.shape == expected.shape
    wanted = (expected / after.scale + after.zero_point).clip(after.low, after.high)
    assert np.abs(actual - wanted).max() <= steps


def int8_weight(random, *shape):
    """The real weights, and a function that makes their `Constant`, with a scale for each row."""
    codes, scales = random.integers(-127, 128, shape), random.uniform(0.001, 0.004, shape[0])
    real = codes * scales.reshape(-1, *[1] * (len(shape) - 1))
    return real, lambda b: Constant(b, real, QuantizedArray.of(codes, scales))


def windows(x, kernel, padding, fill=0.0):
    """Every second window of a channels-first image."""
    padded = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    return sliding_window_view(padded, kernel, axis=(2, 3))[:, :, ::2, ::2]


@widths
def test_convolution_with_uneven_padding_and_a_relu(random, bits):
    (real, weight), bias = int8_weight(random, 4, 3, 3, 2), random.normal(size=4)
    window = ir.Window((3, 2), (2, 2), padding=((0, 1), (2, 0)))

    def lower(b, x):
        return arithmetic.clamp(b, convolution(b, x, weight(b), Constant(b, bias), window), low=0)

    def exact(x):
        sums = np.einsum("ncijhw,ochw->noij", windows(x, (3, 2), window.padding), real)
        return np.maximum(sums + bias[:, None, None], 0)

    # The rescale of a 16-bit sum has a 15-bit multiplier, which may add a step.
    assert_lowered(lower, exact, random.normal(size=(2, 3, 8, 7)), bits, 0.7 if bits == 8 else 1.5)


def test_pools_with_uneven_padding(random):
    x, window = random.normal(size=(1, 3, 8, 7)), ir.Window((3, 2), (2, 2), padding=((0, 1),) * 2)

    def pooled(reduce):
        return lambda x: reduce(windows(x, window.kernel, window.padding, np.nan), axis=(4, 5))

    def lowered(pool):
        return lambda b, x: pool(b, x, resampling.sliding(b, x, window))

    assert_lowered(lowered(resampling.max_pool), pooled(np.nanmax), x, 8)
    assert_lowered(lowered(resampling.average_pool), pooled(np.nanmean), x, 8)


@widths
def test_softmax_and_layer_norm(random, bits):
    x, gain, offset = random.normal(size=(5, 12)), random.normal(size=12), random.normal(size=12)

    def norm(b, x):
        return normalization.layer_norm(b, x, [12], Constant(b, gain), Constant(b, offset), 1e-5)

    def exact_norm(x):
        deviations = x - x.mean(1, keepdims=True)
        return deviations / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gain + offset

    def exact_softmax(x):
        return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    assert_lowered(norm, exact_norm, x, bits)
    assert_lowered(lambda b, x: softmax.softmax(b, x, 1), exact_softmax, x, bits)


@widths
def test_a_table_of_any_function(random, bits):
    def lower(b, x):
        return Tabulated(b, x, np.arctan(x.qparams.all_values().astype(np.float64)))

    assert_lowered(lower, np.arctan, random.normal(size=500), bits, 0.51 if bits == 8 else 2)


def test_a_matrix_product_and_a_resize_by_given_weights(random):
    x, halves = random.normal(size=(2, 4, 4)), (np.eye(4, 3) + np.eye(4, 3, -1)) / 2
    assert_lowered(lambda b, x: matmul(b, x, x), lambda x: x @ x, x, 8)
    assert_lowered(lambda b, x: resize(b, x, {2: halves}), lambda x: x @ halves, x, 8)


def test_an_lstm(random):
    (w, input_weight), (u, hidden_weight) = int8_weight(random, 16, 3), int8_weight(random, 16, 4)

    def lower(b, x):
        zeros = Constant(b, np.zeros((1, 2, 4)))
        stack = [CellWeights(input_weight(b), hidden_weight(b))]
        return recurrent(b, "lstm", x, [zeros, zeros], stack)[0]

    def exact(x):
        hidden, cell, outputs = np.zeros((2, 4)), np.zeros((2, 4)), []
        for row in x:
            sums = np.split(row @ w.T + hidden @ u.T, 4, axis=1)
            write, keep, _, show = (1 / (1 + np.exp(-each)) for each in sums)
            cell = keep * cell + write * np.tanh(sums[2])
            outputs.append(hidden := show * np.tanh(cell))
        return np.stack(outputs)

    assert_lowered(lower, exact, random.normal(size=(6, 2, 3)), 8)


def test_a_refusal_names_the_layer_and_the_operator_as_the_source_does():
    boundary = Boundary()
    b = LayerBuilder(boundary.graph, "dense_1", (1, 2), "FULLY_CONNECTED")
    with pytest.raises(QuantportError, match=r"'dense_1' \(FULLY_CONNECTED\): its weights are not"):
        linear(b, boundary.input(b, ir.FLOAT32), Constant(b, np.full((2, 2), np.nan)))
