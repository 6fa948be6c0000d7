"""Rewrites a program into calls that the stock runtime's kernels take."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from quantport.targets.executorch.tables import read_weights_in_place
from quantport.targets.exported import Editor, expand_adaptive_max, settle_weights

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed


def fit_to_kernels(program: ExportedProgram) -> ExportedProgram:
    editor = Editor(program)
    _drop_memory_formats(editor)
    settle_weights(editor)
    expand_adaptive_max(editor)
    read_weights_in_place(editor)
    for node in editor.calls_of(*_REWRITES):
        with editor.before(node):
            if result := _REWRITES[node.target](editor, node):
                editor.replace(node, result)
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


def _cast(editor: Editor, x: Any, dtype: torch.dtype) -> Any:
    if x is None or x.meta["val"].dtype == dtype:
        return x
    if editor.is_fixed(x):
        return editor.constant(editor.value(x).to(dtype))
    return editor.call(aten.to.dtype, x, dtype)


def _typed_parameters(scale_type: torch.dtype) -> Callable[[Editor, Node], None]:
    """The kernels abort on other types of scale, and misread other types of zero point."""

    def rewrite(editor: Editor, node: Node) -> None:
        node.update_arg(1, _cast(editor, node.args[1], scale_type))
        node.update_arg(2, _cast(editor, node.args[2], torch.int64))

    return rewrite


_REWRITES: dict[Any, Callable[[Editor, Node], Node | None]] = {
    decomposed.quantize_per_channel.default: _typed_parameters(torch.float64),
    decomposed.dequantize_per_channel.default: _typed_parameters(torch.float32),
    decomposed.quantize_per_token.default: _typed_parameters(torch.float64),
    decomposed.dequantize_per_token.default: _typed_parameters(torch.float64),
}
