"""LSTM, GRU and RNN layers as loops over time.

A loop holds one step of every layer that runs the same way, weighted sums of the input included,
so nothing but the result takes memory for each step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.cells import CellEquations, CellFormats, CellKind, CellWeights, fixed_point
from quantport.lowering.matmul import linear
from quantport.lowering.movement import take
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Constant, Deferred, Value, read

State = list[ir.Tensor]  # a layer's hidden state, and any memory
_Cell = tuple[CellWeights, State]


def recurrent(
    b: LayerBuilder,
    kind: CellKind,
    x: Value,
    initial: Sequence[Value],
    stack: Sequence[CellWeights],
    bidirectional: bool = False,
    batch_first: bool = False,
    calibrated: float = math.inf,
) -> list[Value]:
    """The last layer's hidden state at every step, and then the final value of each of `initial`.

    `x` is (steps, batch, features) unless `batch_first`. `stack` runs from the first layer up,
    forward before backward. `initial` is the hidden state and an LSTM's cell state, each
    (len(stack), batch, size). `calibrated` is the largest hidden state that calibration saw.
    """
    steps, order = x.shape[batch_first], (1, 0, 2) if batch_first else (0, 1, 2)
    formats = fixed_point(b, kind, x, steps, initial, stack, calibrated) or CellFormats()
    network = _Network(b, kind, formats)
    sequences, source = [b.transpose(x.write(formats.input), order)], formats.input
    cells = [(layer, network.initial(initial, index)) for index, layer in enumerate(stack)]
    if bidirectional:  # a layer needs all steps of the one below
        states = []
        for pair in zip(cells[::2], cells[1::2], strict=True):
            forward, forward_ends = network.loop(sequences, source, [pair[0]], reverse=False)
            backward, backward_ends = network.loop(sequences, source, [pair[1]], reverse=True)
            sequences, source = [forward, backward], formats.hidden
            states += forward_ends + backward_ends
    else:
        sequence, states = network.loop(sequences, source, cells, reverse=False)
        sequences = [sequence]

    def output(qparams: QParams | None = None) -> ir.Tensor:
        parts = [read(b, sequence, formats.hidden).write(qparams) for sequence in sequences]
        return b.transpose(b.concat(parts, 2), order)

    shape = (*x.shape[:2], len(sequences) * initial[0].shape[2])
    values: list[Value] = [Deferred(shape, output, output)]
    for position, start in enumerate(initial):
        end = b.reshape(b.concat([state[position] for state in states], 0), start.shape)
        values.append(read(b, end, (formats.hidden, formats.memory)[position]))
    return values


@dataclass(frozen=True)
class _Network:
    b: LayerBuilder
    kind: CellKind
    formats: CellFormats

    def initial(self, given: Sequence[Value], index: int) -> State:
        rows = [take(self.b, x, {0: slice(index, index + 1)}, x.shape[1:]) for x in given]
        memory = [rows[-1].write(self.formats.memory)] if self.kind in ("lstm", "gru") else []
        return [rows[0].write(self.formats.hidden), *memory]

    def loop(
        self, sequences: list[ir.Tensor], source: QParams | None, parts: list[_Cell], reverse: bool
    ) -> tuple[ir.Tensor, list[State]]:
        """The hidden state of the last layer at every step, and where each layer's state ends."""
        b = self.b
        if sequences[0].shape[0] == 1:
            ends = self.step([b.reshape(x, x.shape[1:]) for x in sequences], source, parts)
            return b.reshape(ends[-1][0], (1, *ends[-1][0].shape)), ends
        body = ir.Graph()
        rows = [ir.Tensor(x.shape[1:], x.dtype) for x in sequences]
        inner = [(layer, [ir.Tensor(*x.type) for x in state]) for layer, state in parts]
        ends = replace(self, b=replace(b, graph=body)).step(rows, source, inner)
        carried = [x for _, state in inner for x in state]
        body.inputs = [ir.Port(x) for x in carried + rows]
        body.outputs = [ir.Port(x) for x in (*(x for end in ends for x in end), ends[-1][0])]
        initial = [x for _, state in parts for x in state]
        scan = ir.Scan(body, len(carried), reverse)
        results = iter(b.graph.add(scan, *initial, *sequences, layer=b.layer).outputs)
        ends = [[next(results) for _ in end] for end in ends]
        return next(results), ends

    def step(
        self, rows: list[ir.Tensor], source: QParams | None, parts: list[_Cell]
    ) -> list[State]:
        b, formats = self.b, self.formats
        equations = getattr(CellEquations(b, formats), self.kind)
        x, ends = read(b, b.concat(rows, 1), source), []
        for layer, (hidden, *memory) in parts:
            sums = (
                _linear(b, x, layer.input_weight, layer.input_bias),
                _linear(b, read(b, hidden, formats.hidden), layer.hidden_weight, layer.hidden_bias),
            )
            hidden, *memory = equations(*(each.write(formats.sums) for each in sums), *memory)
            if layer.projection:
                unprojected = read(b, hidden, formats.unprojected)
                hidden = _linear(b, unprojected, layer.projection, None).write(formats.hidden)
            x = read(b, hidden, formats.hidden)
            ends.append([hidden, *memory])
        return ends


def _linear(b: LayerBuilder, x: Value, weight: Constant, bias: Constant | None) -> Value:
    return linear(replace(b, shape=(x.shape[0], weight.shape[0])), x, weight, bias)
