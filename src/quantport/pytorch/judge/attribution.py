"""Traces the noise at the outputs back to the layers that make it.

The quantized graph runs without rounding, and after each layer goes on from the float model's
result. What a layer then gets wrong is due to its weights; what rounding its result would add is
known too. An error `e` there moves the outputs by about `J e`, and for random signs `v` the mean
of `(v' J e) ** 2` is the power of that. One backward pass gives `v' J` for all layers at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from quantport.accuracy.losses import CAUSES
from quantport.pytorch.judge.counterparts import Counterparts
from quantport.pytorch.judge.replay import Replay
from quantport.pytorch.layers import QdqLayer, Rounding, operands
from quantport.pytorch.nodes import is_float, operator_name
from quantport.pytorch.ops.canonical import DEQUANTIZERS


class Unrounded(Replay):
    def __init__(
        self, program: ExportedProgram, layers: Sequence[QdqLayer], floats: Counterparts | None
    ) -> None:
        super().__init__(program)
        self.floats = floats
        self.inner = {layer.quantize: layer for layer in layers if layer.quantize}
        self.outer = [layer for layer in layers if layer.is_output]
        self.unquantized = {x.result: x for x in layers if not (x.quantize or x.is_output)}
        self.scores: dict[fx.Node | None, Any] = {_scores(x.result): None for x in self.outer}
        self.signal = dict.fromkeys(self.scores, 0.0)
        self.calls = 0
        self.generator = torch.Generator().manual_seed(0)
        self.ideal: dict[QdqLayer, Tensor] = {}  # in the last call
        self.errors: dict[QdqLayer, Tensor] = {}  # one row for each of CAUSES
        self.noise = {layer: torch.zeros(len(CAUSES), dtype=torch.float64) for layer in layers}

    def follow(self, inputs: Sequence[Tensor], ideal: Sequence[Tensor] | None, draws: int) -> None:
        """`ideal` holds the float model's outputs. Each draw of signs adds to `noise`."""
        with torch.set_grad_enabled(draws > 0):
            outputs = self.outputs(inputs)
        for layer, real, wanted in zip(self.outer, outputs, ideal or outputs, strict=True):
            self.ideal[layer] = wanted.detach()
            if real.is_floating_point():
                self._note(layer, real - wanted)
        if draws:
            self._attribute(draws)

    def run_node(self, node: fx.Node) -> Any:
        if node in self.inner:
            return self._unrounded(self.inner[node], Rounding.of(node, self.env))
        if operator_name(node).startswith("_assert"):  # codes are floats here
            return None
        if (
            node.target in DEQUANTIZERS
            and (codes := self.env[operands(node)[0]]).is_floating_point()
        ):
            result = _constant(Rounding.of(node, self.env)).real(codes).float()
        else:
            result = super().run_node(node)
        if layer := self.unquantized.get(node):
            ideal = self._counterpart(layer, result)
            self._note(layer, result - ideal)
            result = self._joined(layer, result, ideal)
        if node in self.scores:
            self.scores[node] = result
        return result

    def _unrounded(self, layer: QdqLayer, qparams: Rounding) -> Tensor:
        real, qparams = self.env[layer.result], _constant(qparams)
        own, ideal = real.detach(), self._counterpart(layer, real)
        steps = qparams.steps(own if layer.is_dynamic else ideal)
        clamped = steps.clamp(qparams.low - 0.5, qparams.high + 0.5)
        rounding = (steps.round().clamp(qparams.low, qparams.high) - clamped) * qparams.scale
        self._note(layer, own - ideal, rounding, (clamped - steps) * qparams.scale)
        return qparams.steps(self._joined(layer, real, ideal)).float()

    def _counterpart(self, layer: QdqLayer, real: Tensor) -> Tensor:
        found = self.floats.nearest(layer, real.detach()) if self.floats else None
        return real.detach() if found is None else found

    def _joined(self, layer: QdqLayer, real: Tensor, ideal: Tensor) -> Tensor:
        """The values of `ideal`, with the gradient of `real`."""
        joined = real + (ideal - real.detach()).nan_to_num(0, 0, 0)
        self.ideal[layer] = joined if joined.requires_grad else joined.requires_grad_()
        return joined

    def _note(self, layer: QdqLayer, *errors: Tensor) -> None:
        rows = torch.stack([error.detach().flatten().float() for error in errors])
        self.errors[layer] = rows.nan_to_num(0, 0, 0)

    def _attribute(self, draws: int) -> None:
        """Each output counts in proportion to its own power."""
        self.calls += 1
        scores = {node: y for node, y in self.scores.items() if y is not None}
        for node, y in scores.items():
            self.signal[node] += float(y.detach().nan_to_num(0, 0, 0).square().sum())
        inner = [*self.inner.values(), *self.unquantized.values()]
        for _ in range(draws):
            signs = {
                node: (torch.randint(2, y.shape, generator=self.generator) * 2.0 - 1)
                / ((self.signal[node] / self.calls) ** 0.5 or 1)
                for node, y in scores.items()
            }
            slopes: dict[QdqLayer, Any] = {x: signs.get(x.result) for x in self.outer}
            if inner and (live := [node for node, y in scores.items() if y.requires_grad]):
                gradients = torch.autograd.grad(
                    [scores[node] for node in live],
                    [self.ideal[layer] for layer in inner],
                    [signs[node] for node in live],
                    retain_graph=True,
                    allow_unused=True,
                )
                slopes |= zip(inner, gradients, strict=True)
            for layer, slope in slopes.items():
                if slope is not None:
                    moved = self.errors[layer] @ slope.flatten().float().nan_to_num(0, 0, 0)
                    self.noise[layer][: len(moved)] += moved.double().square()


def _constant(qparams: Rounding) -> Rounding:
    """A scale that is chosen at run time has a gradient, which would only cancel out."""
    return Rounding(*(x.detach() if isinstance(x, Tensor) else x for x in qparams))  # type: ignore


def _scores(output: fx.Node) -> fx.Node | None:
    """`output` if it is float, or else the floats that it came from, as by an argmax."""
    node: fx.Node | None = output
    while node and not is_float(node):
        node = next(iter(operands(node)), None)
    return node
