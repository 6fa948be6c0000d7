"""Runs the float model, and finds in it the tensor that each quantized layer stands for.

Quantizing and exporting rename, fold and split operators. So the module's path only narrows the
choice, and the values decide: a convolution with a folded norm is nearest to the norm's output.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from quantport.pytorch import operators
from quantport.pytorch.judge.replay import Replay
from quantport.pytorch.layers import QdqLayer, module_of
from quantport.pytorch.nodes import operator_name
from quantport.pytorch.origins import Snapshot

_ALIKE = 0.5  # the distance between two versions of a tensor, as a share of its norm
_CONTENDING = 4  # a candidate this many times as far off as the nearest is dropped


class Counterparts(Replay):
    def __init__(self, origin: Snapshot, layers: Sequence[QdqLayer]) -> None:
        super().__init__(origin.program, origin.tensors)
        calls: dict[str, list[fx.Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if node.op == "call_function":
                calls[module_of(node)[0]].append(node)
        inner = [layer for layer in layers if layer.calls and not layer.is_output]
        self.candidates = {x: _with_norms(calls[module_of(x.result)[0]]) for x in inner}
        # Bad weights can take a layer far off. A layer that is a whole module matches even so.
        self.certain = {
            layer
            for layer in inner
            if layer.weight_bits and len({x.target for x in calls[module_of(layer.head)[0]]}) == 1
        }
        self.values: dict[fx.Node, Tensor] = {}

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node.op == "call_function" and isinstance(result, Tensor) and result.is_floating_point():
            self.values[node] = result.clone()  # the next call may work in place
        return result

    def nearest(self, layer: QdqLayer, estimate: Tensor) -> Tensor | None:
        """The tensor of the last call that is closest to `estimate`, the layer's own result."""
        distances = {
            node: float((self.values[node] - estimate).norm())
            for node in self.candidates.get(layer, ())
            if node in self.values and self.values[node].shape == estimate.shape
        }
        if not distances:
            return None
        best, size = min(distances, key=distances.__getitem__), float(estimate.norm())
        if distances[best] > _ALIKE * size and layer not in self.certain:
            return None
        if size:
            limit = _CONTENDING * distances[best] + _ALIKE * size
            self.candidates[layer] = [node for node in distances if distances[node] <= limit]
        return self.values[best]


def _with_norms(calls: Sequence[fx.Node]) -> list[fx.Node]:
    norms = [x for call in calls for x in call.users if operator_name(x) in operators.BATCH_NORMS]
    results = [x for norm in norms for x in norm.users if operator_name(x) == "getitem"]
    return [*calls, *norms, *results]
