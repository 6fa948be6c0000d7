"""Compares the IR with PyTorch one layer at a time.

Two correct versions of a deep network drift apart, since a value that is rounded the other way
changes all that follows. So at each `quantize`, PyTorch goes on from the IR's codes: every layer
gets the same input on both sides, and is judged alone.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from quantport import ir
from quantport.frontend import arguments
from quantport.ir.interpreter import Values
from quantport.lowering import Lowered
from quantport.report.replay import Replay
from quantport.report.tally import NEGLIGIBLE, Tally
from quantport.report.verification import Agreement, Departure, difference_text

# Rounding leaves a root mean square error of 0.29 steps, or 0.5 if every value is a tie. A layer
# that is always one step off has 1. Fewer elements than these do not tell the two apart.
_RMS_STEPS, _LEAST_ELEMENTS = 0.8, 16
_TIES = 0.02  # the share of integer results that may differ, as an argmax of equal floats does
_MOVES = (ir.Reshape, ir.Transpose, ir.Slice, ir.Pad)


class _Layer:
    def __init__(self, name: str, tensor: ir.Tensor, step: float | None) -> None:
        self.tensor = tensor
        self.codes = Tally(name, step)
        self.unrounded = Tally(name, step)  # against the values that PyTorch then rounds
        self.is_integer = step is None and tensor.dtype != ir.FLOAT32
        self.allowed = (step or 0) * (1 if tensor.dtype.itemsize == 1 else 2)

    def fault(self) -> str | None:
        codes, unrounded = self.codes, self.unrounded
        if self.is_integer:
            differ = f"{codes.different:,} of its {codes.count:,} integers differ from PyTorch's"
            return differ if codes.different > _TIES * codes.count else None
        negligible = NEGLIGIBLE * codes.largest_value
        if codes.largest_difference > 1.001 * max(self.allowed, negligible):
            return f"it is up to {difference_text(codes.largest_difference, codes.step)} off"
        if codes.step and unrounded.count >= _LEAST_ELEMENTS:
            error = math.sqrt(unrounded.noise / unrounded.count)
            if error > max(_RMS_STEPS * self.allowed, negligible):
                return f"it is typically {error / codes.step:.1f} steps off, where rounding is 0.3"
        return None


class Lockstep(Replay):
    def __init__(self, lowered: Lowered) -> None:
        super().__init__(lowered.exported)
        self.lowered = lowered
        self.trace = Values()
        self.producers = lowered.graph.producers()
        self.compared = {codes.tensor for codes in lowered.codes.values()}
        self.inner: dict[fx.Node, _Layer] = {}
        self.outer = [self._layer(port.tensor, port.scale) for port in lowered.graph.outputs]

    def compare(self, inputs: Sequence[Tensor], trace: Values, outputs: Sequence[Tensor]) -> None:
        """`trace` and `outputs` are the IR's for the same inputs."""
        self.trace = trace
        for layer, expected, actual in zip(self.outer, self(inputs), outputs, strict=True):
            layer.codes.add(expected, actual)

    def run_node(self, node: fx.Node) -> Any:
        expected = super().run_node(node)
        if node not in self.lowered.codes:
            return expected
        real, scale, zero_point, low, high, *_ = fx.map_arg(arguments(node), self.env.__getitem__)
        held = self.lowered.codes[node]
        actual = torch.tensor(self.trace[held.tensor].astype(np.int64) - held.grid.zero_point)

        def decode(codes: Tensor | int) -> Tensor:
            return (torch.as_tensor(codes).double() - zero_point) * scale

        if node not in self.inner:
            self.inner[node] = self._layer(held.tensor, float(scale))
        layer = self.inner[node]
        layer.codes.add(decode(expected), decode(actual))
        rounded = (real > decode(low)) & (real < decode(high)) & (real != 0)
        layer.unrounded.add(real[rounded], decode(actual)[rounded])
        return torch.empty_like(expected).copy_(actual)

    def agreements(self) -> tuple[Agreement, ...]:
        """One for each tensor that is compared."""
        unquantized = [layer for layer in self.outer if layer.tensor not in self.compared]
        layers = {layer.tensor: layer for layer in [*self.inner.values(), *unquantized]}
        return tuple(layer.codes.agreement() for layer in layers.values())

    def departure(self) -> Departure | None:
        for layer in [*self.inner.values(), *self.outer]:
            if fault := layer.fault():
                cause = f"Given the same input as in PyTorch, {fault}: its lowering is at fault."
                return Departure(layer.codes.name, cause)
        return None

    def _layer(self, tensor: ir.Tensor, step: float | None) -> _Layer:
        """Named after what computed the tensor, rather than a reshape before its `quantize`."""
        node = self.producers.get(tensor)
        while node and isinstance(node.op, _MOVES) and node.inputs[0] not in self.compared:
            if node.inputs[0] not in self.producers:
                break
            node = self.producers[node.inputs[0]]
        return _Layer(node.layer if node else "(constant or state)", tensor, step)
