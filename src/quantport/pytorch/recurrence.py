"""PyTorch's recurrent operators, and how to read a call of one."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

aten = torch.ops.aten
T = TypeVar("T")

LSTM, GRU, TANH, RELU = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
LAYERS = (LSTM, GRU, TANH, RELU)
# The layer of which each cell is one step.
CELLS: dict[Any, Any] = {
    aten.lstm_cell.default: LSTM,
    aten.gru_cell.default: GRU,
    aten.rnn_tanh_cell.default: TANH,
    aten.rnn_relu_cell.default: RELU,
}


class Call(NamedTuple, Generic[T]):
    """The arguments of any of `LAYERS`."""

    input: T
    state: T | Sequence[T]
    parameters: Sequence[T]
    has_biases: bool = True
    layers: int = 1
    dropout: float = 0.0
    train: bool = False
    bidirectional: bool = False
    batch_first: bool = False

    @classmethod
    def of_cell(cls, x: T, state: T | Sequence[T], *parameters: T | None) -> "Call[T]":
        given = [each for each in parameters if each is not None]
        return cls(x, state, given, has_biases=len(given) == 4)

    @property
    def states(self) -> list[T]:
        """The hidden state, and an LSTM's cell state."""
        return list(self.state) if isinstance(self.state, Sequence) else [self.state]

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def drops(self) -> bool:
        return self.train and self.dropout > 0 and self.layers > 1

    def with_states(self, states: Sequence[T]) -> "Call[T]":
        return self._replace(state=list(states) if len(states) > 1 else states[0])
