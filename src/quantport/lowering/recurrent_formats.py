"""The parameters of a recurrent layer, and the number formats that its steps compute in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.cells import CELL_GAIN, SUM_BITS, TABLE_BITS, TANH_BITS, CellKind
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Constant, Floats, Quantized, Value

# How far a hidden state may pass its calibrated range: the model does not clip it between steps.
HEADROOM = 4


class CellWeights(NamedTuple):
    """One direction of one layer. An LSTM's gates are i, f, g, o, and a GRU's are r, z, n."""

    input_weight: Constant
    hidden_weight: Constant
    input_bias: Constant | None = None
    hidden_bias: Constant | None = None
    projection: Constant | None = None


class NumberFormat(NamedTuple):
    """Whole numbers of steps of `2**-bits`, or floats if `qparams` is None."""

    bits: int = 0
    qparams: QParams | None = None

    @classmethod
    def fixed(cls, bits: int, width: int, gain: float = 1.0) -> "NumberFormat":
        half = 2 ** (width - 1)
        return cls(bits, QParams.spanning(-half, half - 1, 2.0**-bits / gain))

    @classmethod
    def holding(cls, bound: float, width: int, gain: float = 1.0) -> "NumberFormat":
        """The finest format for numbers up to `bound`, but no finer than what a step computes."""
        bits = width - 1 - math.ceil(math.log2(bound or 1))
        return cls.fixed(min(bits, TANH_BITS), width, gain)

    def write(self, x: Value) -> ir.Tensor:
        return x.quantize(self.qparams) if self.qparams else x.floats()

    def read(self, b: LayerBuilder, x: ir.Tensor) -> Value:
        return Quantized(b, x, self.qparams) if self.qparams else Floats(b, x)


class CellFormats(NamedTuple):
    input: NumberFormat = NumberFormat()
    sums: NumberFormat = NumberFormat()
    hidden: NumberFormat = NumberFormat()
    unprojected: NumberFormat = NumberFormat()  # the hidden state, before any projection
    memory: NumberFormat = NumberFormat()


def fixed_point(
    b: LayerBuilder,
    kind: CellKind,
    x: Value,
    steps: int,
    states: Sequence[Value],
    stack: Sequence[CellWeights],
    calibrated: float,
) -> CellFormats | None:
    """Formats that hold every state for `steps` steps, if `x` and the weights are quantized."""
    source = _input_qparams(x)
    matrices = [part for cell in stack for part in cell if part and len(part.shape) == 2]
    if not source or not all(matrix.quantized for matrix in matrices):
        return None
    starts = [_bound(state) for state in states]
    projections = [np.abs(cell.projection.array).sum(1).max() for cell in stack if cell.projection]
    possible = math.inf if kind == "relu" else max(projections, default=1.0)
    hidden_bound = max(min(possible, calibrated * HEADROOM), starts[0])
    # A step adds less than 1 to a cell state; a GRU subtracts its state from a tanh.
    memory_bound = starts[-1] + (steps if kind == "lstm" else 2)
    if math.isinf(hidden_bound + memory_bound):
        return None
    hidden = NumberFormat.holding(hidden_bound, 16)
    memory = NumberFormat.holding(memory_bound, 31, CELL_GAIN if kind == "lstm" else 1.0)
    if kind != "relu" and min(hidden.bits, memory.bits - TABLE_BITS) < 0:
        raise b.refusal(
            f"its state may reach {max(hidden_bound, memory_bound):.0f}, which is too much",
            "Give it a smaller initial state, or a shorter sequence in each call",
        )
    sums = NumberFormat.fixed(hidden.bits if kind == "relu" else SUM_BITS, 30)
    unprojected = NumberFormat.holding(1, 16) if projections else hidden
    return CellFormats(NumberFormat(qparams=source), sums, hidden, unprojected, memory)


def _input_qparams(x: Value) -> QParams | None:
    """A decoder may run on a constant, which no quantizer rounds."""
    if isinstance(x, Constant):
        return NumberFormat.holding(_bound(x), 16).qparams
    codes = x.small_codes()
    return codes.qparams if codes else None


def _bound(x: Value) -> float:
    if isinstance(x, Constant):
        return float(np.abs(x.array).max())
    codes = x.exact()
    return codes.qparams.reach * codes.qparams.scale if codes else math.inf
