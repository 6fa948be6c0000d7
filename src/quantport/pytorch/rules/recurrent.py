"""LSTM, GRU and RNN layers and their cells."""

import math
from typing import Any

from quantport.lowering.cells import CellKind
from quantport.lowering.recurrent import recurrent
from quantport.lowering.recurrent_formats import CellWeights
from quantport.lowering.values import Constant, Value
from quantport.pytorch.compat import decomposed
from quantport.pytorch.nodes import arguments
from quantport.pytorch.recurrence import CELLS, GRU, LAYERS, LSTM, RELU, TANH, Call
from quantport.pytorch.rules.builder import NodeBuilder, Rules
from quantport.pytorch.rules.layers import in_training

_KINDS: dict[Any, CellKind] = {LSTM: "lstm", GRU: "gru", TANH: "tanh", RELU: "relu"}


def _layers(b: NodeBuilder, operator: Any, call: Call[Any]) -> list[Value]:
    if call.drops:
        in_training(b)
    if not all(isinstance(each, Constant) for each in call.parameters):
        raise b.refusal("its weights are computed at run time", "Make them parameters")
    count = len(call.parameters) // (call.layers * call.directions)
    stack = []
    for start in range(0, len(call.parameters), count):
        parts = call.parameters[start : start + count]
        weights = CellWeights(*parts[: 4 if call.has_biases else 2])
        stack.append(weights._replace(projection=parts[-1]) if count % 2 else weights)
    options = call.bidirectional, call.batch_first, _calibrated(b) if call.layers == 1 else math.inf
    return recurrent(b, _KINDS[operator], call.input, call.states, stack, *options)


def _cell(b: NodeBuilder, *options: Any) -> Value | list[Value]:
    call: Call[Value] = Call.of_cell(*options)
    x, *states = (each.reshaped(b, (1, *each.shape)) for each in (call.input, *call.states))
    _, *ends = _layers(b, CELLS[b.node.target], call._replace(input=x).with_states(states))
    results = [end.reshaped(b, end.shape[1:]) for end in ends]
    return results if len(results) > 1 else results[0]


def _calibrated(b: NodeBuilder) -> float:
    """The largest hidden state that calibration saw, read from the output's `quantize`."""
    outputs = [user for user in b.node.users if user.args[1:] == (0,)] or [b.node]
    for user in outputs[0].users:
        if user.target is decomposed.quantize_per_tensor.default:
            _, scale, zero_point, low, high, *_ = arguments(user)
            return max(high - zero_point, zero_point - low) * scale
    return math.inf


RULES: Rules = {
    LAYERS: lambda b, *options: _layers(b, b.node.target, Call(*options)),
    tuple(CELLS): _cell,
}
