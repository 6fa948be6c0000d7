"""Splits up distances and similarities, so that the values inside them are calibrated."""

from collections.abc import Container

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from quantport.pytorch.nodes import argument
from quantport.pytorch.quantization.graphs import NodeWriter

aten = torch.ops.aten


def cosine_similarity(write: NodeWriter, node: Node, varying: Container[Node]) -> Node | None:
    """sum(a / max(|a|, eps) * b / max(|b|, eps))"""
    a, b = argument(node, "x1"), argument(node, "x2")
    rank = node.meta["val"].ndim + 1
    axis = argument(node, "dim") % rank - rank
    sizes = [(*[1] * rank, *x.meta["val"].shape)[axis] for x in (a, b)]
    if not statically_known_true(sizes[0] == sizes[1]):
        return None  # one side broadcasts along the sum

    def unit(x: Node) -> Node:
        length = write(aten.linalg_vector_norm.default, x, 2, [axis], True)
        least = write(aten.clamp_min.default, length, argument(node, "eps"))
        return write(aten.div.Tensor, x, least)

    return write(aten.sum.dim_IntList, write(aten.mul.Tensor, unit(a), unit(b)), [axis])


def pairwise_distance(write: NodeWriter, node: Node, varying: Container[Node]) -> Node:
    """|a - b + eps|"""
    difference = write(aten.sub.Tensor, argument(node, "x1"), argument(node, "x2"))
    shifted = write(aten.add.Tensor, difference, argument(node, "eps"))
    order, keep = argument(node, "p"), argument(node, "keepdim")
    return write(aten.linalg_vector_norm.default, shifted, order, [-1], keep)


def vector_norm(write: NodeWriter, node: Node, varying: Container[Node]) -> Node | None:
    """sum(abs(x)) or max(abs(x)); the 2-norm has an integer form of its own."""
    reduce = {1: aten.sum.dim_IntList, torch.inf: aten.amax.default}.get(argument(node, "ord"))
    if reduce is None:
        return None
    sizes = write(aten.abs.default, node.all_input_nodes[0])
    return write(reduce, sizes, argument(node, "dim") or [], argument(node, "keepdim"))
