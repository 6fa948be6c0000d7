"""Recurrent layers in the quantized graph, and loops over cells that become layers."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import quantport as qp
from support.quantized import calls, integers, snr
from support.sequences import Model, assert_faithful, noise, outputs, whole


def rewritten(model, sample):
    """The float graph that the quantizer annotates. It computes what the model does."""
    module = torch.export.export(model, sample).module()
    module = qp.Quantizer().transform_for_annotation(module)
    module.graph.lint()
    torch.testing.assert_close(outputs(module, [sample]), outputs(model, [sample]))
    return module


def stacked_cells(m, x):
    low, high, scores = None, None, []
    for t in range(x.shape[1]):
        low = m.lstm(m.embed(x[:, t, :]).tanh(), low)
        high = m.gru(low[0], high)
        scores.append(m.head(high + low[0]).relu())
    return torch.stack(scores, dim=1), high, low


def backwards_unbatched(m, x):
    h, steps = None, []
    for row in reversed(x[0].unbind(0)[1:]):
        h = m.rnn(row, h)
        steps.insert(0, h.unsqueeze(-1))
    return torch.cat(steps, dim=-1)


def both_ways(m, x):
    ahead, behind = None, None
    for t in range(x.shape[1]):
        ahead, behind = m.rnn(x[:, t], ahead), m.rnn(x[:, -1 - t], behind)
    return ahead - behind


def fed_back(m, x):
    h, y = None, x[:, 0]
    for _ in range(3):
        h = m.rnn(y, h)
        y = m.head(h)
    return y


def every_cell_state(m, x):
    state, cells = None, []
    for t in range(3):
        state = m.lstm(m.embed(x[:, t]), state)
        cells.append(state[1])
    return torch.stack(cells)


def shuffled(m, x):
    h, steps = None, []
    for t in (2, 0, 1, 1):
        h = m.rnn(x[:, t] * (t + 1), h)
        steps.append(h * t)
    return torch.stack(steps), torch.cat(steps[::2], dim=1)


def with_cells(function):
    return Model(
        function,
        embed=nn.Linear(3, 4),
        lstm=nn.LSTMCell(4, 5),
        gru=nn.GRUCell(5, 5, bias=False),
        rnn=nn.RNNCell(3, 5, nonlinearity="relu"),
        head=nn.Linear(5, 3),
    )


@pytest.mark.parametrize("function", [stacked_cells, backwards_unbatched, both_ways])
def test_a_loop_over_cells_does_not_grow_with_the_sequence(function):
    short, long = (rewritten(with_cells(function), (torch.randn(2, n, 3),)) for n in (3, 6))
    assert len(short.graph.nodes) == len(long.graph.nodes)


@pytest.mark.parametrize(
    ("function", "layer", "count"),
    [(fed_back, "rnn_relu", 3), (every_cell_state, "lstm", 3), (shuffled, "rnn_relu", 1)],
)
def test_an_irregular_loop_keeps_its_meaning(function, layer, count):
    module = rewritten(with_cells(function), (torch.randn(2, 3, 3),))
    assert len(calls(module, layer)) == count


@pytest.mark.parametrize("function", [stacked_cells, backwards_unbatched])
def test_a_loop_over_cells_compiles_to_integers(function):
    assert_faithful(with_cells(function), noise((24, 4, 3), count=2))


def test_every_matrix_is_int8_and_the_batch_stays_free():
    model = whole(nn.LSTM(3, 6, 2, batch_first=True, bidirectional=True, proj_size=4))
    quantized = qp.quantize(model, noise((1, 5, 3), count=64))
    parameters = [x for layer in calls(quantized, "lstm") for x in layer.args[2]]
    matrices = [x for x in parameters if x.op == "call_function"]
    assert [integers(quantized, x)[0].dtype for x in matrices] == [torch.int8] * 12
    x = torch.randn(3, 5, 3)
    assert snr(model(x)[0], quantized(x)[0]) > 25


def test_a_state_that_is_passed_in_and_out_has_one_scale():
    def forward(m, x, h, c, g, r):
        y, state = m.lstm(x, (h, c))
        return state, m.gru(y, g)[1], m.rnn(y, r)[1]

    model = Model(forward, lstm=nn.LSTM(3, 8), gru=nn.GRU(8, 8), rnn=nn.RNN(8, 8, 1, "relu"))
    zeros = (torch.zeros(1, 1, 8),) * 4  # which alone would give the inputs no range
    artifact = assert_faithful(model, [x + zeros for x in noise((4, 1, 3))])
    given, returned = (
        [(spec.dtype, spec.scale, spec.zero_point) for spec in specs]
        for specs in (artifact.inputs[1:], artifact.outputs)
    )
    assert given == returned
    assert [dtype for dtype, *_ in given] == [torch.int8, torch.int16, torch.int16, torch.int8]


def test_plain_prepare_pt2e_and_overrides():
    model = Model(lambda m, x: m.layer(m.embed(x)), embed=nn.Linear(3, 4), layer=nn.GRU(4, 8, 2))
    samples = noise((6, 2, 3))
    quantizer = qp.Quantizer(overrides={nn.GRU: "a16w8"})
    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(), quantizer)
    outputs(prepared, samples)
    artifact = assert_faithful(model, samples, quantized=convert_pt2e(prepared))
    dtypes = [spec.dtype for spec in artifact.inputs + artifact.outputs]
    assert dtypes == [torch.int8, torch.int16, torch.int16]


def test_training_reaches_the_weights_and_its_dropout_can_be_switched_off():
    model, samples = whole(nn.LSTM(3, 8, 2, dropout=0.3)).train(), noise((4, 2, 3), count=24)
    prepared = prepare_qat_pt2e(torch.export.export(model, samples[0]).module(), qp.Quantizer())
    prepared(*samples[0])[0].sum().backward()
    assert all(parameter.grad.any() for parameter in prepared.parameters())
    outputs(prepared, samples)
    quantized = move_exported_model_to_eval(convert_pt2e(prepared))
    assert_faithful(model.eval(), samples, quantized=quantized, floor=20)
