"""Buffers that `forward` mutates are state, from calibration to the device."""

import copy

import pytest
import torch
from torch import nn

import quantport as qp
from support.sequences import Model, assert_faithful, noise, outputs


def copied(m, x):
    window = torch.cat([m.history, x], dim=2)
    m.history.copy_(window[:, :, -6:])
    return m.conv(window)


def assigned(m, x):
    window = torch.cat([m.history, x], dim=2)
    m.history = window[:, :, 2:].detach()
    return m.conv(window)


def shifted_through_slices(m, x):
    m.history[:, :, :-2] = m.history[:, :, 2:].clone()
    m.history[:, :, -2:] = x
    return m.conv(m.history)


def rolled(m, x):
    m.history.copy_(m.history.roll(-1, 2))
    m.history[..., -1] = x[..., 0]
    return m.conv(m.history)


def ring(m, x):
    m.history.index_copy_(2, m.position, x[..., :1])
    m.position.add_(1).remainder_(6)
    return m.conv(m.history)


def ring_by_subscript(m, x):
    m.history[:, :, m.position] = x[..., :1]
    m.position.copy_((m.position + 1) % 6)
    return m.conv(m.history)


def running_sum(m, x):
    m.total += x
    return m.total


def moving_average(m, x):
    m.total.mul_(0.8).add_(x, alpha=0.2)
    return x - m.total


def running_peak(m, x):
    m.total.copy_(torch.maximum(m.total * 0.9, x.abs()))
    return m.total + x


def counted(m, x):
    m.count += 1
    return x, m.count.clone()


def running_mean(m, x):
    m.weight += 1
    m.total += x.abs()
    return m.total / m.weight


def swapped(m, x):
    oldest = m.older.clone()
    m.older.copy_(m.total)
    m.total.copy_(x)
    return oldest, oldest + m.older


def swapped_by_assignment(m, x):
    oldest = m.older
    m.older, m.total = m.total, x
    return oldest


def write_only(m, x):
    m.total.copy_(x * 2)
    return x + 1


def cleared(m, x):
    y = x + m.older
    m.older.zero_()
    return y


def lstm_state(m, x):
    y, (h, c) = m.lstm(x, (m.h, m.c))
    m.h.copy_(h)
    m.c.copy_(c)
    return y


def assigned_gru_state(m, x):
    y, m.h = m.gru(x, m.h)
    return y


def cell_state(m, x):
    h, c = m.cell(x[:, 0], (m.h[0], m.c[0]))
    m.h[0], m.c[0] = h, c
    return h


STREAMS = {
    "windows": [copied, assigned, shifted_through_slices, rolled],
    "rings": [ring, ring_by_subscript],
    "sums": [running_sum, moving_average, running_peak, counted, running_mean],
    "copies": [swapped, swapped_by_assignment, write_only, cleared],
    "recurrent": [lstm_state, assigned_gru_state, cell_state],
}


def streaming(function):
    return Model(
        function,
        conv=nn.Conv1d(3, 4, 6),
        lstm=nn.LSTM(2, 8, 2, batch_first=True),
        gru=nn.GRU(2, 8, 2, batch_first=True),
        cell=nn.LSTMCell(2, 8),
        history=torch.randn(1, 3, 6),
        total=torch.zeros(1, 3, 2),
        older=torch.randn(1, 3, 2),
        position=torch.tensor([2]),
        count=torch.tensor(0),
        weight=torch.tensor(0.0),
        h=torch.zeros(2, 1, 8),
        c=torch.randn(2, 1, 8),
    )


@pytest.mark.quick("windows", "rings", "recurrent")
@pytest.mark.parametrize("kind", STREAMS)
def test_state_carries_over_until_reset(kind):
    parts = nn.ModuleList(map(streaming, STREAMS[kind]))
    model = Model(lambda m, x: [part(x) for part in m.parts], parts=parts)
    samples = noise((1, 3, 2), count=16)
    before = copy.deepcopy(model.state_dict())
    quantized = qp.quantize(model, samples)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    kept = {name: buffer for name, buffer in quantized.named_buffers() if name in before}
    assert kept and all(torch.equal(buffer, before[name]) for name, buffer in kept.items())
    artifact = assert_faithful(model, samples, quantized=quantized)
    artifact.reset()
    first = outputs(artifact, samples)
    artifact.reset()
    torch.testing.assert_close(outputs(artifact, samples), first, rtol=0, atol=0)


def test_a_slow_average_moves_by_less_than_an_8_bit_step():
    def forward(m, x):
        m.total = m.total * 0.998 + x * 0.002
        return m.total

    model, samples = Model(forward, total=torch.ones(4)), noise((4,), count=200)
    assert_faithful(model, samples, floor=40)


def test_integer_state_is_exact_past_what_a_float_holds():
    def forward(m, x):
        m.clock.copy_(m.clock * 3 + x)
        n = m.clock
        divided = [(n % divisor, n // divisor) for divisor in (1, 3, 7, 16, 1000003)]
        return divided, 5 - n, n - x, n < x, n <= x, n > 2, n >= 2, n == x, n != x

    model = Model(forward, clock=torch.tensor([0, 0, 2**24, -(2**24)]))
    samples = [(torch.tensor([step, -2, 1, -1]),) for step in (2, -4, 5)]
    artifact = qp.compile(qp.quantize(model, samples), samples[0], target="c", integer_only=True)
    torch.testing.assert_close(outputs(artifact, samples), outputs(model, samples), rtol=0, atol=0)


def test_writing_at_several_indices_takes_negative_ones_and_broadcasts():
    def forward(m, x, where):
        m.rows[:, where] = x
        return m.rows.clone()

    places = ([0, 3], [-1, 1], [2, -5])
    samples = [(torch.randn(2, 1), torch.tensor(where)) for where in places]
    assert_faithful(Model(forward, rows=torch.randn(3, 5, 2)), samples, "a16w8", floor=60)


def test_state_outside_buffers_is_refused():
    def forward(m, x):
        y, m.state = m.gru(x, getattr(m, "state", None))
        return y

    with pytest.raises(qp.QuantportError, match="register_buffer"):
        qp.quantize(Model(forward, gru=nn.GRU(2, 4)), noise((1, 1, 2)))


def test_a_buffer_that_grows_is_refused():
    def forward(m, x):
        m.past = torch.cat([m.past, x])
        return m.past.sum(0)

    with pytest.raises(qp.QuantportError, match="buffer 'past' another shape"):
        qp.quantize(Model(forward, past=torch.zeros(1, 2)), noise((1, 2)))
