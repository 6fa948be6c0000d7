"""PyTorch's recurrent operators: how to read a call, and how to trace one quickly."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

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


def _empty_results(*arguments: Any) -> tuple[Tensor, ...]:
    """Tensors shaped like the results of a layer."""
    call: Call[Tensor] = Call(*arguments)
    x, width = call.input, call.directions * call.states[0].shape[2]
    # PyTorch computes with time first, whatever the input's order.
    order = (1, 0, 2) if call.batch_first else (0, 1, 2)
    sequence = x.new_empty(x.shape[order[0]], x.shape[order[1]], width).permute(order)
    return sequence, *(x.new_empty(state.shape) for state in call.states)


@contextmanager
def quick_tracing() -> Iterator[None]:
    """Spares `torch.export` from running every step of a layer only to learn its shapes."""
    places: list[tuple[dict[Any, Any], Any]] = [(decomposition_table, layer) for layer in LAYERS]
    places += [(layer.py_kernels, key) for layer in LAYERS for key in layer.py_kernels]
    before = [table[key] for table, key in places]

    def install(kernels: Iterable[Callable[..., Any]]) -> None:
        for (table, key), kernel in zip(places, kernels, strict=True):
            table[key] = kernel
        for layer in LAYERS:
            layer._dispatch_cache.clear()

    install(map(_shortened, before))
    try:
        yield
    finally:
        install(before)


def _shortened(steps: Callable[..., Any]) -> Callable[..., Any]:
    """The steps still run on real numbers, and where they are being recorded."""

    @wraps(steps)
    def kernel(*arguments: Any) -> Any:
        only_shapes = is_fake(arguments[0]) and get_proxy_mode() is None
        return _empty_results(*arguments) if only_shapes else steps(*arguments)

    return kernel
