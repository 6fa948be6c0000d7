"""Rewrites a program into calls that the stock runtime's kernels take."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from quantport.pytorch.compat import decomposed
from quantport.pytorch.exporters.common import Editor, expand_adaptive_max, settle_weights
from quantport.pytorch.exporters.executorch.tables import read_weights_in_place

aten = torch.ops.aten

_SCALE_TYPES = {
    decomposed.quantize_per_channel.default: torch.float64,
    decomposed.dequantize_per_channel.default: torch.float32,
    decomposed.quantize_per_token.default: torch.float64,
    decomposed.dequantize_per_token.default: torch.float64,
}


def fit_to_kernels(program: ExportedProgram) -> ExportedProgram:
    editor = Editor(program)
    _drop_memory_formats(editor)
    settle_weights(editor)
    expand_adaptive_max(editor)
    read_weights_in_place(editor)
    _cast_parameters(editor)
    return editor.finish()


def _drop_memory_formats(editor: Editor) -> None:
    """Most kernels take only contiguous tensors, and some misread others."""
    for node in list(editor.graph.nodes):
        if node in editor.specs and editor.is_fixed(node):
            if not editor.value(node).is_contiguous():
                node.replace_all_uses_with(editor.constant(editor.value(node)))
        elif node.kwargs.get("memory_format"):
            node.update_kwarg("memory_format", torch.contiguous_format)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # holds for any layout of the input


def _cast_parameters(editor: Editor) -> None:
    """The kernels abort on other types of scale, and misread other types of zero point."""
    casts: dict[tuple[Node, torch.dtype], Node] = {}
    node: Any
    for node in editor.calls_of(*_SCALE_TYPES):
        for index, dtype in ((1, _SCALE_TYPES[node.target]), (2, torch.int64)):
            x = node.args[index]
            if x is None or x.meta["val"].dtype == dtype:
                continue
            if editor.is_fixed(x):
                casts[x, dtype] = editor.constant(editor.value(x).to(dtype))
            elif (x, dtype) not in casts:
                with editor.before(node):
                    casts[x, dtype] = editor.call(aten.to.dtype, x, dtype)
            node.update_arg(index, casts[x, dtype])
