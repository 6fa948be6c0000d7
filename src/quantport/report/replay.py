"""Runs an exported program in PyTorch, call by call and on state of its own."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind


class Replay(fx.Interpreter):
    """State carries over between calls. A subclass may replace results in `run_node`."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self.signature = program.graph_signature
        stored = {**program.state_dict, **program.constants}
        self.stored = {
            spec.target: stored[spec.target].clone()
            if spec.kind == InputKind.BUFFER
            else stored[spec.target]
            for spec in self.signature.input_specs
            if spec.target is not None
        }

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = (x.clone(memory_format=torch.contiguous_format) for x in inputs)
        arguments = [
            next(given) if spec.target is None else self.stored[spec.target]
            for spec in self.signature.input_specs
        ]
        results = self.run(*arguments, enable_io_processing=False)
        outputs = []
        for spec, result in zip(self.signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result.clone())
            elif spec.kind == OutputKind.BUFFER_MUTATION and spec.target is not None:
                self.stored[spec.target] = result
        return outputs


class Jittered(Replay):
    """Moves a quarter of all activations by one step, which is more than other rounding does."""

    def __init__(self, program: ExportedProgram, seed: int) -> None:
        super().__init__(program)
        self.generator = torch.Generator().manual_seed(seed)
        self.activations = _reachable(program.graph.nodes, self.signature.user_inputs)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        quantizes = getattr(node.target, "__name__", "").startswith("quantize_")
        if not (quantizes and node in self.activations and result.numel()):
            return result
        draw = torch.randint(8, result.shape, generator=self.generator)
        moved = result.long() + (draw == 0).long() - (draw == 1).long()
        limits = torch.iinfo(result.dtype)
        return moved.clamp(limits.min, limits.max).to(result.dtype)


def _reachable(nodes: Iterable[fx.Node], sources: Collection[Any]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in nodes:
        if node.name in sources or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
