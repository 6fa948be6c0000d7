"""The parameters of a recurrent call, and the number formats that its steps compute in."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder
from quantport.lowering.cells import CELL_GAIN, SUM_BITS, TABLE_BITS, TANH_BITS
from quantport.lowering.grid import Grid
from quantport.lowering.values import Constant, Floats, Quantized, Value, small_integers
from quantport.pytorch.nodes import arguments
from quantport.pytorch.recurrence import LSTM, RELU, Call

# Over the calibrated range of a hidden state: PyTorch does not clip it between steps.
HEADROOM = 4


class Layer(NamedTuple):
    """The parameters of one direction of one layer."""

    input_weight: Constant
    hidden_weight: Constant
    input_bias: Constant | None
    hidden_bias: Constant | None
    projection: Constant | None


class Format(NamedTuple):
    """Whole numbers of steps of `2**-bits`, or floats if there is no `grid`."""

    bits: int = 0
    grid: Grid | None = None

    @classmethod
    def fixed(cls, bits: int, width: int, gain: float = 1.0) -> "Format":
        half = 2 ** (width - 1)
        return cls(bits, Grid.spanning(-half, half - 1, 2.0**-bits / gain))

    @classmethod
    def holding(cls, bound: float, width: int, gain: float = 1.0) -> "Format":
        """The finest for numbers up to `bound`, but no finer than what a step computes."""
        bits = width - 1 - math.ceil(math.log2(bound or 1))
        return cls.fixed(min(bits, TANH_BITS), width, gain)

    def write(self, x: Value) -> ir.Tensor:
        return x.quantize(self.grid) if self.grid else x.floats()

    def read(self, b: Builder, x: ir.Tensor) -> Value:
        return Quantized(b, x, self.grid) if self.grid else Floats(b, x)


class Formats(NamedTuple):
    input: Format = Format()
    sums: Format = Format()
    hidden: Format = Format()
    unprojected: Format = Format()  # the hidden state, before any projection
    memory: Format = Format()


def layers_of(b: Builder, call: Call[Value]) -> list[Layer]:
    constants = [each for each in call.parameters if isinstance(each, Constant)]
    if len(constants) < len(call.parameters):
        raise b.refusal("its weights are computed at run time", "Make them parameters")
    count = len(constants) // (call.layers * call.directions)
    stack = []
    for start in range(0, len(constants), count):
        first, second, *rest = constants[start : start + count]
        third, fourth = rest[:2] if call.has_biases else (None, None)
        stack.append(Layer(first, second, third, fourth, rest[-1] if count % 2 else None))
    return stack


def fixed_point(b: Builder, kind: Any, call: Call[Value], stack: list[Layer]) -> Formats | None:
    """Formats that hold every state, if the input and the weights are quantized."""
    source = _input_grid(call.input)
    weights = [each for each in call.parameters if len(each.shape) == 2]
    if not source or not all(isinstance(each, Constant) and each.encoding for each in weights):
        return None
    starts = [_bound(state) for state in call.states]
    projections = [np.abs(x.projection.array).sum(1).max() for x in stack if x.projection]
    possible = math.inf if kind is RELU else max(projections, default=1.0)
    hidden_bound = max(min(possible, _observed(b, call) * HEADROOM), starts[0])
    # A step adds less than 1 to a cell state; a GRU subtracts its state from a tanh.
    memory_bound = starts[-1] + (call.input.shape[call.batch_first] if kind is LSTM else 2)
    if math.isinf(hidden_bound + memory_bound):
        return None
    hidden = Format.holding(hidden_bound, 16)
    memory = Format.holding(memory_bound, 31, CELL_GAIN if kind is LSTM else 1.0)
    if kind is not RELU and min(hidden.bits, memory.bits - TABLE_BITS) < 0:
        raise b.refusal(
            f"its state may reach {max(hidden_bound, memory_bound):.0f}, which is too much",
            "Give it a smaller initial state, or a shorter sequence in each call",
        )
    sums = Format.fixed(hidden.bits if kind is RELU else SUM_BITS, 30)
    unprojected = Format.holding(1, 16) if projections else hidden
    return Formats(Format(grid=source), sums, hidden, unprojected, memory)


def _input_grid(x: Value) -> Grid | None:
    """A decoder may run on a constant, which no quantizer rounds."""
    if isinstance(x, Constant):
        return Format.holding(_bound(x), 16).grid
    codes = small_integers(x)
    return codes.grid if codes else None


def _bound(x: Value) -> float:
    if isinstance(x, Constant):
        return float(np.abs(x.array).max())
    codes = x.exact()
    return codes.grid.reach * codes.grid.scale if codes else math.inf


def _observed(b: Builder, call: Call[Value]) -> float:
    """The largest hidden state that calibration saw: the reach of the grid that the output gets."""
    quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
    outputs = [user for user in b.node.users if user.args[1:] == (0,)] or [b.node]
    for user in outputs[0].users:
        if user.target is quantize and call.layers == 1:
            _, scale, zero_point, low, high, *_ = arguments(user)
            return max(high - zero_point, zero_point - low) * scale
    return math.inf
