"""The `cadence` target: a .pte of fused `cadence::` operators, run on the registry's kernels."""

from collections.abc import Sequence

import numpy as np
import torch

from quantport.errors import QuantportError
from quantport.pytorch import operators
from quantport.pytorch.capture import Program
from quantport.pytorch.compat import pytree
from quantport.pytorch.exporters import pte
from quantport.pytorch.exporters.cadence.fusion import fuse
from quantport.pytorch.exporters.common import Editor, ExportedBuild, explained
from quantport.pytorch.exporters.common.build import is_real
from quantport.pytorch.nodes import layer_name, operator_name
from quantport.pytorch.ops import register_ops
from quantport.targets.interface import Request

_NO_ARITHMETIC = operators.SELECTING | operators.PADDING | operators.JOINING | operators.SHAPE_ONLY
_NO_ARITHMETIC |= {"", "getitem", "copy", "quantized_embedding_byte"}


class CadenceBuild(ExportedBuild):
    suffix = ".pte"
    cost_method = (
        "Flash is the exact size of the .pte file and RAM that of the arena that Cadence plans, "
        "both without the runtime. MACs are counted from the graph."
    )

    def __init__(self, program: Program, request: Request) -> None:
        super().__init__(program, request)
        for spec in self.inputs:
            if not all(isinstance(size, int) for size in spec.shape):
                raise QuantportError(
                    f"input {spec.name!r} has a dynamic axis, but Cadence's passes need fixed "
                    "shapes. Compile without dynamic_shapes."
                )
        register_ops()
        with explained("cadence"):
            editor = _fused(program)
            self.float_layers = _float_layers(editor)
            self.pte = pte.for_cadence(editor.finish())
            self.data, self.arena = self.pte.data, self.pte.arena
            self.module = self.pte.program.module(check_guards=False)
            states = self.pte.program.graph_signature.buffers_to_mutate.values()
            self.first_state = {name: self.module.get_buffer(name).clone() for name in states}
            self.run(self.examples)
        self.reset()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        flat = [torch.from_numpy(np.array(x, order="C")) for x in inputs]
        args, kwargs = pytree.tree_unflatten(flat, self.pte.program.call_spec.in_spec)
        with torch.no_grad():
            return [y.numpy().copy() for y in pytree.tree_leaves(self.module(*args, **kwargs))]

    def reset(self) -> None:
        for name, first in self.first_state.items():
            self.module.get_buffer(name).copy_(first)


def _fused(program: Program) -> Editor:
    """A graph that came fused keeps its operators."""
    source = program.original
    is_fused = any(getattr(x.target, "namespace", "") == "cadence" for x in source.graph.nodes)
    editor = Editor(source.run_decompositions({}) if is_fused else program.exported)
    fuse(editor)
    return editor


def _float_layers(editor: Editor) -> list[str]:
    found = []
    for node in filter(is_real, editor.graph.nodes):
        name = operator_name(node)
        if not (name in _NO_ARITHMETIC or name.startswith("dequantize") or editor.is_fixed(node)):
            found.append(layer_name(node))
    return list(dict.fromkeys(found))


build = CadenceBuild
