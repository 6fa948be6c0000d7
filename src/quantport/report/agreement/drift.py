"""Judges outputs alone. The yardstick is how far rounding moves this model's outputs."""

from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from quantport.report.layers import QUANTIZERS, varying_nodes
from quantport.report.replay import Calls, Replay
from quantport.report.tally import NEGLIGIBLE, Tally, tallies

_JITTERED_RUNS = 4
_MARGIN = 2  # on the noise power of the worst of them


class Drift:
    def __init__(self, program: ExportedProgram, inputs: Calls, expected: Calls) -> None:
        self.program, self.inputs, self.expected = program, inputs, expected
        self.steps = [None] * len(expected[0])

    def excess(self, actual: Calls) -> str | None:
        """Says which output differs by more than rounding explains, if any."""
        for index, tally in enumerate(tallies(self.expected, actual, self.steps)):
            if not tally.different:
                continue
            others = [run[index] for run in self._jittered]
            if self.expected[0][index].is_floating_point():
                allowed = max(NEGLIGIBLE**2 * tally.signal, *(other.noise for other in others))
                departs = tally.noise > _MARGIN * allowed
            else:
                departs = tally.different > _MARGIN * max(other.different for other in others)
            if departs:
                return f"output_{index} differs by more than rounding explains"
        return None

    @cached_property
    def _jittered(self) -> list[list[Tally]]:
        steady = list(map(Replay(self.program), self.inputs))
        runs = (_Jittered(self.program, seed) for seed in range(_JITTERED_RUNS))
        return [tallies(steady, list(map(run, self.inputs)), self.steps) for run in runs]


class _Jittered(Replay):
    """Moves a quarter of all activations by one step, which is more than other rounding does."""

    def __init__(self, program: ExportedProgram, seed: int) -> None:
        super().__init__(program)
        self.generator = torch.Generator().manual_seed(seed)
        self.varying = varying_nodes(program)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if not (node.target in QUANTIZERS and node in self.varying and result.numel()):
            return result
        draw = torch.randint(8, result.shape, generator=self.generator)
        moved = result.long() + (draw == 0).long() - (draw == 1).long()
        limits = torch.iinfo(result.dtype)
        return moved.clamp(limits.min, limits.max).to(result.dtype)
