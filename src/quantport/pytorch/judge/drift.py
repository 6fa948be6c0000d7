"""Judges the outputs alone, by how far another rounding of the activations would move them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from quantport.accuracy.tally import Calls, Tally, tallies
from quantport.pytorch.judge.replay import Replay, outputs_of
from quantport.pytorch.layers import QUANTIZERS, operands
from quantport.pytorch.nodes import varying_nodes
from quantport.pytorch.samples import Inputs
from quantport.verify.tolerances import exceeds_jitter

_JITTERED_RUNS = 4


class Drift:
    def __init__(self, program: ExportedProgram, inputs: Sequence[Inputs], expected: Calls) -> None:
        self.program, self.inputs, self.expected = program, inputs, expected

    def excess(self, actual: Calls) -> str | None:
        """Says which output differs by more than rounding explains, if any."""
        for index, tally in enumerate(tallies(self.expected, actual)):
            if tally.different and exceeds_jitter(tally, [run[index] for run in self._jittered]):
                return f"output_{index} differs by more than rounding explains"
        return None

    @cached_property
    def _jittered(self) -> list[list[Tally]]:
        steady = outputs_of(Replay(self.program), self.inputs)
        runs = (_Jittered(self.program, seed) for seed in range(_JITTERED_RUNS))
        return [tallies(steady, outputs_of(run, self.inputs)) for run in runs]


class _Jittered(Replay):
    """Moves a quarter of all activations by one step, which is more than a correct target does."""

    def __init__(self, program: ExportedProgram, seed: int) -> None:
        super().__init__(program)
        self.generator = torch.Generator().manual_seed(seed)
        self.varying = varying_nodes(program, operands)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if not (node.target in QUANTIZERS and node in self.varying and result.numel()):
            return result
        draw = torch.randint(8, result.shape, generator=self.generator)
        moved = result.long() + (draw == 0).long() - (draw == 1).long()
        limits = torch.iinfo(result.dtype)
        return moved.clamp(limits.min, limits.max).to(result.dtype)
