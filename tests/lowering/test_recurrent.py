"""Recurrent layers as integer loops, and as float loops where they were left in float."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import quantport as qp
from quantport.pytorch.speed import quick_tracing
from support.lowering import rounded
from support.sequences import Model, assert_faithful, loops, noise, outputs, whole

# One model holds several layers, since tracing costs more than all else.
KINDS = {
    "lstm": lambda: [
        nn.LSTM(3, 8, 2, batch_first=True),
        nn.LSTM(3, 8, 2, bidirectional=True, proj_size=5),
        nn.LSTM(3, 7, bias=False, proj_size=2),
    ],
    "gru": lambda: [nn.GRU(3, 8, 3, bias=False), nn.GRU(3, 5, 2, True, True, bidirectional=True)],
    "rnn": lambda: [
        nn.RNN(3, 8, 2, bidirectional=True),
        nn.RNN(3, 8, 2, "relu", batch_first=True, bidirectional=True),
        nn.RNN(3, 6, 1, "relu", bias=False),
    ],
}


def side_by_side(layers, before=lambda x: x):
    """Each layer on the input, and the last one unbatched too."""

    def forward(m, x):
        x = before(x)
        return [layer(x) for layer in m.layers], m.layers[-1](x[0])

    return Model(forward, layers=nn.ModuleList(layers))


@pytest.mark.quick("lstm-a8w8", "gru-a16w8", "rnn-a8w8")
@pytest.mark.parametrize("scheme", ["a8w8", "a16w8"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_form_holds(kind, scheme):
    assert_faithful(side_by_side(KINDS[kind]()), noise((5, 24, 3), count=2), scheme)


def test_c_equals_the_reference():
    layers = [nn.GRU(3, 5, bidirectional=True), nn.RNN(3, 4), nn.LSTM(3, 6, proj_size=3)]
    samples = noise((4, 2, 3), count=3)
    quantized = qp.quantize(side_by_side(layers), samples)
    artifacts = (qp.compile(quantized, samples[0], target=name) for name in ("c", "reference"))
    torch.testing.assert_close(*(outputs(each, samples) for each in artifacts), rtol=0, atol=0)


def test_explicit_learned_and_handed_on_states():
    def forward(m, x, h, c):
        _, (h, c) = m.encoder(x, (h * 3, c * 20))
        start = m.start.expand(-1, x.shape[1], -1)
        return m.decoder(x, (h, c)), m.gru(x, h * 5), m.gru(x[:1], start), m.relu(x, h * 30)

    options = {"num_layers": 2, "bidirectional": True}
    model = Model(
        forward,
        encoder=nn.LSTM(3, 6, **options),
        decoder=nn.LSTM(3, 6, **options),
        gru=nn.GRU(3, 6, **options),
        relu=nn.RNN(3, 6, nonlinearity="relu", **options),
        start=torch.randn(4, 1, 6),
    )
    assert_faithful(model, noise((3, 16, 3), (4, 16, 6), (4, 16, 6), count=1), "a16w8")


def long_memory(layer, steps):
    """Units that forget over 2 to `steps` steps; in an LSTM, one counts and never forgets."""
    size = layer.hidden_size
    spans = torch.logspace(1, torch.tensor(steps).log2().item(), size, base=2).log()
    with torch.no_grad():
        layer.bias_ih_l0[size : 2 * size] = spans
        if isinstance(layer, nn.LSTM):
            layer.bias_ih_l0[:size] = -spans / 2
            layer.bias_ih_l0[::size] = torch.tensor([20.0, 20.0, 20.0, 0.0])
    return whole(layer)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_long_memory_holds_over_a_long_sequence(layer):
    model = long_memory(layer(4, 16), 1000)
    assert_faithful(model, noise((1000, 8, 4), count=1), "a16w8", floor=30, target="c")


def test_large_weights_saturate_gates_without_overflow():
    model = side_by_side([nn.LSTM(3, 8), nn.GRU(3, 8), nn.RNN(3, 8)], before=lambda x: x * 300)
    assert_faithful(model, noise((4, 64, 3), count=2), "a16w8", floor=12)


def test_faint_signals_wide_projections_and_a_constant_input():
    def forward(m, x):
        _, latent = m.projected(x)
        return m.faint(x * 0.02), latent, m.decoder(m.silence, x[:1])

    model = Model(
        forward,
        faint=nn.GRU(8, 32, bias=False),
        projected=nn.LSTM(8, 128, proj_size=64),
        decoder=nn.GRU(2, 8),
        silence=torch.zeros(3, 8, 2),
    )
    assert_faithful(model, noise((6, 8, 8), count=1), "a16w8", floor=40)


def test_code_does_not_grow_with_the_sequence_and_only_the_input_takes_memory(tmp_path):
    model = Model(
        lambda m, x: m.head(m.layer(x)[0][:, -1]),
        layer=nn.LSTM(2, 16, 2, batch_first=True),
        head=nn.Linear(16, 3),
    )
    lines, memory = [], []
    for steps in (10, 210):
        artifact = assert_faithful(model, noise((1, steps, 2)), target="c")
        assert len(loops(artifact)) == 1
        artifact.save(tmp_path)
        code, _ = (tmp_path / "model.c").read_text().split("#ifdef MODEL_SELF_TEST")
        lines.append(code.count("\n"))
        memory.append(artifact.report().ram)
    assert lines[1] <= lines[0] + 4
    assert memory[1] - memory[0] == 200 * 2


@pytest.mark.slow
def test_the_work_of_compiling_does_not_grow_with_the_sequence():
    def python_calls(steps):
        samples = noise((1, steps, 3), count=1)
        with cProfile.Profile() as profile:
            qp.compile(qp.quantize(model, samples), samples[0], target="reference")
        return pstats.Stats(profile).total_calls

    model = whole(nn.GRU(3, 4, batch_first=True))
    _, short, long = map(python_calls, (2, 3, 300))  # the first one fills PyTorch's caches
    assert long < 1.2 * short


def test_quick_tracing_still_records_the_steps_of_a_decomposition():
    model, samples = whole(nn.GRU(3, 4)), noise((2, 1, 3), count=2)
    with quick_tracing():
        module = torch.export.export(model, samples[0]).run_decompositions().module()
    torch.testing.assert_close(outputs(module, samples), outputs(model, samples))


def test_layers_and_cells_left_in_float_compute_what_pytorch_does():
    def forward(m, x):
        x = rounded(x, 0.03)
        cells = [cell(x[1], cell(x[0])) for cell in m.cells]
        return [layer(x) for layer in m.layers], cells, m.cells[0](x[0, 0])

    layers = [*KINDS["lstm"]()[1:], KINDS["gru"]()[1], *KINDS["rnn"]()[:2]]
    cells = [nn.LSTMCell(3, 4), nn.GRUCell(3, 4, False), nn.RNNCell(3, 4, True, "relu")]
    model = Model(forward, layers=nn.ModuleList(layers), cells=nn.ModuleList(cells))
    samples = noise((5, 2, 3), count=2)
    artifact = qp.compile(model, samples[0], target="reference")
    assert loops(artifact)
    torch.testing.assert_close(outputs(artifact, samples), outputs(model, samples))
    assert "layers.0" in artifact.report().float_layers


def test_dropout_between_layers_is_refused():
    model = Model(lambda m, x: m.layer(rounded(x, 0.03)), layer=nn.GRU(3, 4, 2, dropout=0.5))
    with pytest.raises(qp.QuantportError, match=r"'layer'.*training mode"):
        qp.compile(model.train(), (torch.randn(2, 1, 3),), target="reference")
