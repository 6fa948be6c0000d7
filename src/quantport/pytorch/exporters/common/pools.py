"""Adaptive max pooling, which neither ONNX nor ExecuTorch has."""

import torch
from torch.fx import Node

from quantport.pytorch.exporters.common.editor import Editor
from quantport.pytorch.nodes import arguments

aten = torch.ops.aten
_ADAPTIVE_MAX = (aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)


def expand_adaptive_max(editor: Editor) -> None:
    """Rewrites each pool as a gather of its windows and a maximum, unless its indices are read."""
    for node in editor.calls_of(*(packet.default for packet in _ADAPTIVE_MAX)):
        x, counts = arguments(node)
        shape = x.meta["val"].shape
        axes = dict(enumerate(counts, len(shape) - len(counts)))
        is_known = all(isinstance(shape[axis], int) or count == 1 for axis, count in axes.items())
        if not is_known or any(user.args[1] == 1 and user.users for user in node.users):
            continue
        with editor.before(node):
            for axis, count in axes.items():
                x = _maxima(editor, x, axis, count)
        for user in list(node.users):
            editor.replace(user, x)


def _maxima(editor: Editor, x: Node, axis: int, count: int) -> Node:
    if count == 1:
        return editor.call(aten.amax.default, x, [axis], True)
    edges = torch.arange(count + 1) * x.meta["val"].shape[axis]
    first, last = edges[:-1, None] // count, (edges[1:, None] - 1) // count
    windows = torch.minimum(first + torch.arange(int((last - first).max()) + 1), last)
    sizes = editor.sizes(x)
    x = editor.call(aten.index_select.default, x, axis, windows.flatten())
    x = editor.reshape(x, [*sizes[:axis], *windows.shape, *sizes[axis + 1 :]])
    return editor.call(aten.amax.default, x, [axis + 1])
