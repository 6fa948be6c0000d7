"""Which layers of a quantize/dequantize graph are left in float, and what each multiplies."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from quantport.pytorch import operators
from quantport.pytorch.compat import pytree
from quantport.pytorch.nodes import (
    argument,
    arguments,
    has_tag,
    layer_name,
    operator_name,
    varying_nodes,
)
from quantport.pytorch.operators import value_operands
from quantport.targets.interface import LayerCost

_STATIC = ("per_tensor", "per_channel", "per_channel_group")
_QUANTIZERS = {f"quantize_{kind}" for kind in _STATIC}
_DEQUANTIZERS = {f"dequantize_{kind}" for kind in _STATIC}
_BY_TOKEN = ("quantize_per_token", "dequantize_per_token")
_MOVING = operators.SELECTING | operators.PADDING | operators.JOINING | {"getitem", "copy"}
_MOVING |= operators.DROPOUTS | operators.CASTS | {"detach", "lift_fresh_copy"}
_POINTWISE = operators.ACTIVATIONS | operators.CLAMPS | operators.ARITHMETIC


def float_layers(program: ExportedProgram) -> list[str]:
    """The layers that do not lie between a dequantize and a quantize with fixed scales.

    Pointwise arithmetic and data movement may share a pair with the layer beside them.
    """
    varying = varying_nodes(program, value_operands)
    exact: dict[Node, bool] = {}  # holds integers, or codes that were only dequantized and moved
    entered: dict[Node, bool] = {}  # is computed from such values alone
    chained: dict[Node, bool] = {}  # holds the result of a layer that was not rounded since
    for node in program.graph.nodes:
        name, inputs = operator_name(node), varying.get(node, value_operands(node))
        exact[node] = (
            not _is_real(node)
            or name in _DEQUANTIZERS
            or (name in _MOVING and all(exact[x] for x in inputs))
        )
        entered[node] = exact[node] or (bool(name) and all(entered[x] for x in inputs))
        chained[node] = not exact[node] and (not _is_light(node) or any(map(chained.get, inputs)))

    rounded: dict[Node, bool] = {}  # nothing but pointwise arithmetic lies before its quantize
    scaling: set[Node] = set()  # quantizes by token, or finds the scales; its layer is named anyway
    for node in reversed(program.graph.nodes):
        readers = [user for user in node.users if node in value_operands(user)]
        feeds_scales = (user in scaling and not _is_by_token(user, node) for user in readers)
        if operator_name(node) in _BY_TOKEN or (readers and all(feeds_scales)):
            scaling.add(node)
        rounded[node] = node.op != "output" and all(
            operator_name(user) in _QUANTIZERS or (_is_light(user) and rounded[user])
            for user in readers
        )

    def is_float(node: Node) -> bool:
        name, operands = operator_name(node), value_operands(node)
        if not name or name in _MOVING | _QUANTIZERS | _DEQUANTIZERS:
            return False
        if not any(map(_is_real, (node, *operands))):
            return False
        if _is_real(node) and not rounded[node]:
            return True
        if not all(exact[weight] for weight in _weights(node)):
            return True
        return not all(entered[x] and (_is_light(node) or not chained[x]) for x in varying[node])

    found = (node for node in varying if node not in scaling and is_float(node))
    return list(dict.fromkeys(map(layer_name, found)))


def layer_costs(program: ExportedProgram) -> list[LayerCost]:
    """The layers that multiply and accumulate, at the sizes of the example inputs."""
    return [
        LayerCost(layer_name(node), name, _MACS[name](node))
        for node in program.graph.nodes
        if (name := operator_name(node)) in _MACS
    ]


def _is_by_token(user: Node, x: Node) -> bool:
    """Whether `user` quantizes `x` by token."""
    return operator_name(user) in _BY_TOKEN and user.args[0] is x


def _is_real(node: Node) -> bool:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return any(isinstance(x, Tensor) and x.is_floating_point() for x in leaves)


def _is_light(node: Node) -> bool:
    return has_tag(node, torch.Tag.pointwise) or operator_name(node) in _MOVING | _POINTWISE


def _weights(node: Node) -> list[Node]:
    """The weights that the node multiplies by."""
    if operator_name(node) not in _MACS:
        return []
    found = [argument(node, name) for name in ("weight", "mat2", "other", "w_ih", "w_hh")]
    matrices = (x for x in argument(node, "params") or () if len(_shape(x)) == 2)
    return [*filter(None, found), *matrices]


def _shape(node: Any) -> list[int]:
    return [optimization_hint(size) for size in node.meta["val"].shape]


def _convolution(node: Node) -> int:
    x, weight = arguments(node)[:2]
    is_transposed = "transpose" in operator_name(node) or argument(node, "transposed")
    return math.prod(_shape(x if is_transposed else node)) * math.prod(_shape(weight)[1:])


def _product(left: int) -> Callable[[Node], int]:
    return lambda node: math.prod(_shape(node)) * _shape(node.args[left])[-1]


def _recurrence(node: Node) -> int:
    steps = math.prod(_shape(node.args[0])[:-1])
    return steps * sum(math.prod(_shape(weight)) for weight in _weights(node))


def _attention(node: Node) -> int:
    query, key, value = map(_shape, node.args[:3])
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _each(names: str, count: Callable[[Node], int]) -> dict[str, Callable[[Node], int]]:
    return dict.fromkeys(names.split(), count)


_MACS = {
    **_each("conv1d conv2d conv3d convolution", _convolution),
    **_each("conv_transpose1d conv_transpose2d conv_transpose3d", _convolution),
    **_each("linear matmul mm bmm", _product(0)),
    **_each("addmm baddbmm", _product(1)),
    **_each("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell", _recurrence),
    **_each("scaled_dot_product_attention", _attention),
}
