"""Compares a target with PyTorch one layer at a time.

Two correct versions of a deep network drift apart, since a value that is rounded the other way
changes all that follows. So after each layer, PyTorch goes on from the target's result: every
layer gets the same input on both sides, and is judged alone.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from quantport.accuracy.losses import Loss
from quantport.accuracy.tally import Calls
from quantport.pytorch import recurrence
from quantport.pytorch.judge.activations import Activations
from quantport.pytorch.judge.replay import Replay, to_numpy
from quantport.pytorch.layers import QUANTIZERS, QdqLayer, Rounding, operands
from quantport.pytorch.nodes import varying_nodes
from quantport.pytorch.samples import Inputs
from quantport.report.verification import Departure
from quantport.targets.interface import TensorSpec
from quantport.verify.tolerances import HIDDEN_ROUNDING, ONE_ROUNDING, LayerCheck


class Lockstep(Replay):
    def __init__(
        self, program: ExportedProgram, losses: Mapping[QdqLayer, Loss], ports: Sequence[TensorSpec]
    ) -> None:
        super().__init__(program)
        self.losses = losses
        self.varying = varying_nodes(program, operands)
        self.ports = dict(zip((x for x in losses if x.is_output), ports, strict=True))
        self.checks: dict[QdqLayer, LayerCheck] = {}
        self.given: dict[fx.Node, tuple[QdqLayer, Tensor]] = {}

    def follow(self, inputs: Sequence[Inputs], calls: Iterable[Activations]) -> Calls:
        """Compares each of the target's calls, and returns their outputs."""
        results = []
        for sample, (outputs, inner) in zip(inputs, calls, strict=True):
            # Where two layers show the same tensor, the first one computed it.
            self.given = {layer.held: (layer, x) for layer, x in reversed(inner.items())}
            if not self.checks:
                self._start()
            for layer, expected, actual in zip(self.ports, self(sample), outputs, strict=True):
                self.checks[layer].results.add(to_numpy(expected), actual)
            results.append(outputs)
        return results

    def run_node(self, node: fx.Node) -> Any:
        expected = super().run_node(node)
        if node not in self.given:
            return expected
        layer, actual = self.given[node]
        check = self.checks[layer]
        if not layer.is_static or expected.shape != actual.shape:
            check.results.add(to_numpy(expected.double()), to_numpy(actual))
        else:
            qparams, real = Rounding.of(node, self.env), self.env[layer.result]
            decoded, steps = qparams.real(actual.double()), qparams.steps(real)
            check.results.add(to_numpy(qparams.real(expected.double())), to_numpy(decoded))
            rounded = (steps > qparams.low) & (steps < qparams.high) & (real != 0)
            check.unrounded.add(to_numpy(real[rounded]), to_numpy(decoded[rounded]))
        return expected.clone().copy_(actual) if expected.shape == actual.shape else expected

    def departure(self, culprit: str) -> Departure | None:
        for layer, check in self.checks.items():
            if fault := check.fault(self.losses[layer].tally.noise):
                cause = f"Given the same input as in PyTorch, {fault}: {culprit} is at fault."
                return Departure(layer.name, cause)
        return None

    def _start(self) -> None:
        """Makes the checks, with slack for a layer inside which each side rounds by itself."""
        slack: dict[fx.Node, float] = {}
        for node, varying in self.varying.items():
            slack[node] = max([slack[x] for x in varying], default=0)
            if node in self.given:
                layer = self.given[node][0]
                self.checks[layer] = LayerCheck(layer.step, layer.bits, slack[node])
                slack[node] = 0
            elif node.target in QUANTIZERS and node.args[0] in self.given:
                slack[node] = ONE_ROUNDING
            elif node.target in (*QUANTIZERS, *recurrence.LAYERS, *recurrence.CELLS):
                slack[node] = HIDDEN_ROUNDING
        for layer, port in self.ports.items():
            bits = 8 * port.dtype.itemsize
            self.checks[layer] = LayerCheck(port.scale, bits, slack.get(layer.result, 0))
