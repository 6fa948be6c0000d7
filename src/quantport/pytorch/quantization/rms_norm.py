"""Recognises a hand-written RMS norm, whose squares would not survive rounding to 8 bits."""

import torch
from torch.fx import Graph, Node

from quantport.pytorch.nodes import argument, operator_name
from quantport.pytorch.quantization.graphs import NodeWriter

aten = torch.ops.aten


def fuse_rms_norms(graph: Graph) -> None:
    """x * rsqrt(mean(x**2) + eps), or x / sqrt(...), and a weight after it, become `rms_norm`."""
    for node in list(graph.nodes):
        if not (match := _match(node)):
            continue
        x, axis, eps = match
        features, last = x.meta["val"].shape[axis], axis in (-1, x.meta["val"].ndim - 1)
        if not isinstance(features, int):
            continue
        weight = _weight_after(node, features) if last else None
        result = next(iter(node.users)) if weight else node
        write = NodeWriter(result)
        x = x if last else write(aten.transpose.int, x, axis, -1)
        norm = write(aten.rms_norm.default, x, [features], weight, eps)
        result.replace_all_uses_with(norm if last else write(aten.transpose.int, norm, axis, -1))


def _match(node: Node) -> tuple[Node, int, float] | None:
    """The input, the axis and eps of the norm that ends in `node`."""
    name = operator_name(node)
    if name not in ("mul", "div") or len(node.all_input_nodes) != 2 or node.kwargs:
        return None
    x, root = node.all_input_nodes
    if name == "mul" and operator_name(x) == "rsqrt":
        x, root = root, x
    if operator_name(root) != ("rsqrt" if name == "mul" else "sqrt"):
        return None
    mean, eps = argument(root, "self"), 0.0
    if operator_name(mean) == "add" and len(mean.all_input_nodes) == 1 and not mean.kwargs:
        mean, eps = argument(mean, "self"), argument(mean, "other")
    if operator_name(mean) != "mean" or not argument(mean, "keepdim"):
        return None
    axes, square = argument(mean, "dim") or [], argument(mean, "self")
    squares = {"pow": (x, 2), "mul": (x, x), "square": (x,)}
    if len(axes) != 1 or square.args != squares.get(operator_name(square)):
        return None
    return (x, axes[0], float(eps)) if isinstance(eps, int | float) else None


def _weight_after(node: Node, features: int) -> Node | None:
    if len(node.users) != 1 or operator_name(user := next(iter(node.users))) != "mul":
        return None
    stored = (x for x in user.all_input_nodes if x.op == "get_attr")
    return next((x for x in stored if x.meta["val"].shape == (features,)), None)
