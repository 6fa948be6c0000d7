"""LSTM, GRU and RNN layers and their cells, as loops over time.

A loop holds one step of every layer that runs the same way, weighted sums of the input included,
so nothing but the result takes memory for each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.cells import STEPS, Step
from quantport.lowering.recurrent_formats import Format, Formats, Layer, fixed_point, layers_of
from quantport.lowering.registry import rule
from quantport.lowering.values import Constant, Deferred, Value, moved
from quantport.lowering.weighted_sum import Core, weighted_sum
from quantport.pytorch.nodes import layer_name
from quantport.pytorch.recurrence import CELLS, GRU, LAYERS, LSTM, Call
from quantport.pytorch.rules.movement import take

State = list[ir.Tensor]  # a layer's hidden state, and any memory


@rule(*LAYERS)
def layers(b: Builder, *options: Any) -> list[Value]:
    return _lower(b, b.node.target, Call(*options))


@rule(*CELLS)
def cell(b: Builder, *options: Any) -> Value | list[Value]:
    def reshaped(x: Value, shape: ir.Shape) -> Value:
        return moved(b, x, lambda tensor: b.reshape(tensor, shape), shape)

    call: Call[Value] = Call.of_cell(*options)
    x, *states = (reshaped(each, (1, *each.shape)) for each in (call.input, *call.states))
    _, *ends = _lower(b, CELLS[b.node.target], call._replace(input=x).with_states(states))
    results = [reshaped(end, end.shape[1:]) for end in ends]
    return results if len(results) > 1 else results[0]


def _lower(b: Builder, kind: Any, call: Call[Value]) -> list[Value]:
    if call.drops:
        raise b.refusal("it is in training mode", "Call model.eval() before quantizing")
    stack = layers_of(b, call)
    formats = fixed_point(b, kind, call, stack) or Formats()
    network = _Network(b, kind, formats)
    order = (1, 0, 2) if call.batch_first else (0, 1, 2)
    sequences, source = [b.transpose(formats.input.write(call.input), order)], formats.input
    states = [network.initial(call.states, index) for index in range(len(stack))]
    if call.bidirectional:  # a layer needs all steps of the one below
        groups = [[[index], [index + 1]] for index in range(0, len(stack), 2)]
    else:
        groups = [[list(range(len(stack)))]]
    for group in groups:
        results = []
        for reverse, indices in enumerate(group):
            parts = [(stack[index], states[index]) for index in indices]
            sequence, ends = network.loop(sequences, source, parts, bool(reverse))
            results.append(sequence)
            states[indices[0] : indices[-1] + 1] = ends
        sequences, source = results, formats.hidden

    def output(target: Format) -> ir.Tensor:
        parts = [target.write(formats.hidden.read(b, sequence)) for sequence in sequences]
        return b.transpose(b.concat(parts, 2), order)

    shape = (*call.input.shape[:2], call.directions * call.states[0].shape[2])
    values: list[Value] = [
        Deferred(shape, lambda grid: output(Format(grid=grid)), lambda: output(Format()))
    ]
    for position, initial in enumerate(call.states):
        end = b.reshape(b.concat([state[position] for state in states], 0), initial.shape)
        values.append((formats.hidden, formats.memory)[position].read(b, end))
    return values


@dataclass(frozen=True)
class _Network:
    b: Builder
    kind: Any
    formats: Formats

    def initial(self, given: Sequence[Value], index: int) -> State:
        rows = [take(self.b, x, {0: slice(index, index + 1)}, x.shape[1:]) for x in given]
        memory = [self.formats.memory.write(rows[-1])] if self.kind in (LSTM, GRU) else []
        return [self.formats.hidden.write(rows[0]), *memory]

    def loop(
        self,
        sequences: Sequence[ir.Tensor],
        source: Format,
        parts: Sequence[tuple[Layer, State]],
        reverse: bool,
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
        results = iter(b.graph.add(scan, *initial, *sequences, layer=layer_name(b.node)).outputs)
        ends = [[next(results) for _ in end] for end in ends]
        return next(results), ends

    def step(
        self, rows: Sequence[ir.Tensor], source: Format, parts: Sequence[tuple[Layer, State]]
    ) -> list[State]:
        b, formats = self.b, self.formats
        equations = Step(b, formats.unprojected.bits, formats.memory.bits)
        x, ends = source.read(b, b.concat(rows, 1)), []
        for layer, (hidden, *memory) in parts:
            sums = (
                _linear(b, x, layer.input_weight, layer.input_bias),
                _linear(b, formats.hidden.read(b, hidden), layer.hidden_weight, layer.hidden_bias),
            )
            hidden, *memory = STEPS[self.kind](equations, *map(formats.sums.write, sums), *memory)
            if layer.projection:
                unprojected = formats.unprojected.read(b, hidden)
                hidden = formats.hidden.write(_linear(b, unprojected, layer.projection, None))
            x = formats.hidden.read(b, hidden)
            ends.append([hidden, *memory])
        return ends


def _linear(b: Builder, x: Value, weight: Constant, bias: Constant | None) -> Value:
    batch, features = x.shape

    def apply(core: Core, tensor: ir.Tensor) -> ir.Tensor:
        rows = b.reshape(tensor, (1, 1, batch, features))
        return b.reshape(core(rows), (batch, weight.shape[0]))

    return weighted_sum(b, x, weight, bias, ir.Window(), 1, lambda w: w[:, None, None], apply)
