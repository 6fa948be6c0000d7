"""Compares a target with PyTorch one layer at a time.

Two correct versions of a deep network drift apart, since a value that is rounded the other way
changes all that follows. So after each layer, PyTorch goes on from the target's result: every
layer gets the same input on both sides, and is judged alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from quantport.pytorch import recurrence
from quantport.report.agreement.views import View
from quantport.report.layers import QUANTIZERS, Layer, Rounding, operands, varying_nodes
from quantport.report.replay import Replay
from quantport.report.tally import NEGLIGIBLE, Tally
from quantport.report.text import difference_text
from quantport.report.verification import Agreement
from quantport.targets.interface import TensorSpec

# Rounding leaves a root mean square error of 0.29 steps, or 0.5 if every value is a tie. A layer
# that is always one step off has 1. Fewer elements than these do not tell the two apart.
_RMS_STEPS, _LEAST_ELEMENTS = 0.8, 16
_TIES = 0.02  # the share of integer results that may differ, as an argmax of equal floats does
# A layer that rounds inside is judged by its root mean square error, as a share of its signal.
_ONE_ROUNDING = 0.003  # of an input that both sides share, so that only ties differ
_HIDDEN_ROUNDING = 0.01


class _Check:
    def __init__(self, step: float | None, bits: int | None, slack: float) -> None:
        self.results = Tally(step)
        self.unrounded = Tally(step)  # against the values that PyTorch then rounds
        self.allowed = (step or 0) * (1 if (bits or 0) <= 8 else 2)
        self.slack, self.is_integer = slack, False

    def fault(self, quantizing_noise: float) -> str | None:
        results, unrounded = self.results, self.unrounded
        if self.is_integer:
            differ = f"{results.different:,} of its {results.count:,} integers differ"
            return differ if results.different > _TIES * results.count else None
        negligible = NEGLIGIBLE * results.largest_value
        if self.slack:
            allowed = (
                self.slack**2 * results.signal + (_RMS_STEPS * self.allowed) ** 2 * results.count
            )
            if self.slack == _HIDDEN_ROUNDING:  # an unstable recurrence amplifies any rounding
                allowed = max(allowed, quantizing_noise)
            snr = f"its signal-to-noise ratio is only {results.agreement().snr_db:.1f} dB"
            return snr if results.noise > allowed else None
        if results.largest_difference > 1.001 * max(self.allowed, negligible):
            return f"it is up to {difference_text(results.largest_difference, results.step)} off"
        if results.step and unrounded.count >= _LEAST_ELEMENTS:
            error = math.sqrt(unrounded.noise / unrounded.count)
            if error > max(_RMS_STEPS * self.allowed, negligible):
                return (
                    f"it is typically {error / results.step:.1f} steps off, where rounding is 0.3"
                )
        return None


class Lockstep(Replay):
    def __init__(
        self, program: ExportedProgram, noise: Mapping[Layer, float], ports: Sequence[TensorSpec]
    ) -> None:
        """`noise` is what quantizing leaves in each layer on the same samples: a sum of squares."""
        super().__init__(program)
        self.noise = noise
        self.varying = varying_nodes(program)
        self.ports = dict(zip((x for x in noise if x.is_output), ports, strict=True))
        self.checks: dict[Layer, _Check] = {}
        self.given: dict[fx.Node, tuple[Layer, Tensor]] = {}

    def compare(self, inputs: Sequence[Tensor], view: View) -> None:
        # Where two layers show one tensor, it is the first that computed it.
        self.given = {_shown(layer): (layer, x) for layer, x in reversed(view.inner.items())}
        if not self.checks:
            self._start()
        for layer, expected, actual in zip(self.ports, self(inputs), view.outputs, strict=True):
            self.checks[layer].results.add(expected, actual)
            self.checks[layer].is_integer = not expected.is_floating_point()

    def run_node(self, node: fx.Node) -> Any:
        expected = super().run_node(node)
        if node not in self.given:
            return expected
        layer, actual = self.given[node]
        check = self.checks[layer]
        if not layer.is_static or expected.shape != actual.shape:
            check.results.add(expected, actual)
        else:
            grid, real = Rounding.of(node, self.env), self.env[layer.result]
            decoded, steps = grid.real(actual.double()), grid.steps(real)
            check.results.add(grid.real(expected.double()), decoded)
            rounded = (steps > grid.low) & (steps < grid.high) & (real != 0)
            check.unrounded.add(real[rounded], decoded[rounded])
        return expected.clone().copy_(actual) if expected.shape == actual.shape else expected

    def agreements(self) -> dict[Layer, Agreement]:
        return {layer: check.results.agreement() for layer, check in self.checks.items()}

    def first_fault(self) -> tuple[Layer, str] | None:
        faults = ((layer, check.fault(self.noise[layer])) for layer, check in self.checks.items())
        return next(((layer, fault) for layer, fault in faults if fault), None)

    def _start(self) -> None:
        """Finds the layers that hold a rounding which the two sides do on their own."""
        slack: dict[fx.Node, float] = {}
        for node in self.varying:
            slack[node] = max([slack.get(x, 0) for x in operands(node)], default=0)
            if node in self.given:
                layer = self.given[node][0]
                self.checks[layer] = _Check(layer.step, layer.bits, slack[node])
                slack[node] = 0
            elif node.target in QUANTIZERS and node.args[0] in self.given:
                slack[node] = _ONE_ROUNDING
            elif node.target in QUANTIZERS or node.target in (
                *recurrence.LAYERS,
                *recurrence.CELLS,
            ):
                slack[node] = _HIDDEN_ROUNDING
        for layer, port in self.ports.items():
            self.checks[layer] = _Check(
                port.scale, 8 * port.dtype.itemsize, slack.get(layer.result, 0)
            )


def _shown(layer: Layer) -> fx.Node:
    return layer.quantize if layer.quantize and layer.is_static else layer.result
