"""The torchao quantizer: puts an observer on every tensor that becomes integers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize, FakeQuantizeBase
from torchao.quantization.pt2e import quantizer as pt2e

from quantport.errors import QuantportError
from quantport.nodes import layer_name
from quantport.quantization import operators
from quantport.quantization.batch_norm import check_earlier_folding, fold_batch_norms
from quantport.quantization.graphs import argument
from quantport.quantization.observers import (
    ActivationObserver,
    BiasObserver,
    HistogramObserver,
    Observer,
    WeightObserver,
)
from quantport.quantization.overrides import Overrides, Selector
from quantport.quantization.placement import Placement
from quantport.quantization.ranges import METHODS, min_max
from quantport.quantization.rewrites import simplify
from quantport.quantization.schemes import BIAS, Grid, scheme_named

DEFAULT_RANGES = "min-max"
_ANNOTATION = "quantization_annotation"
_TRAINING_DECAY = 0.01

# A node's result, or an operand on its way into a node.
Site = Node | tuple[Node, Node]


class Quantizer(pt2e.Quantizer):
    """Annotates an exported model for `prepare_pt2e` or `prepare_qat_pt2e`.

    Args:
        scheme: `a8w8`, `a16w8` or `a8w4`.
        overrides: other schemes for chosen modules, by name or class.
        ranges: how calibration chooses a range: `min-max`, `percentile` or `least-error`.
    """

    def __init__(
        self,
        scheme: str = "a8w8",
        *,
        overrides: Mapping[Selector, str] | None = None,
        ranges: str = DEFAULT_RANGES,
    ) -> None:
        if ranges not in METHODS:
            raise QuantportError(f"unknown ranges {ranges!r}; choose one of {', '.join(METHODS)}")
        self._scheme = scheme_named(scheme)
        self._overrides = Overrides(overrides or {})
        self._method = METHODS[ranges]

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Makes in-place operators plain and folds batch norms. Safe to call twice."""
        if not model.meta.get("quantport_transformed"):
            check_earlier_folding(model)
            self._overrides.check(model.graph)
        for write in simplify(model.graph):
            raise QuantportError(
                f"layer '{layer_name(write)}' writes in place to a view or a buffer; "
                "call run_decompositions({}) on the exported program before preparing it"
            )
        fold_batch_norms(model)
        model.graph.eliminate_dead_code()
        model.recompile()
        model.meta["quantport_transformed"] = True
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        first_sites: dict[Observer, Site] = {}
        for site, observer in self._observers(model, training=False).items():
            first = first_sites.setdefault(observer, site)
            spec = _spec(observer) if first is site else pt2e.SharedQuantizationSpec(first)
            if isinstance(site, Node):
                _annotation(site).output_qspec = spec
            else:
                _annotation(site[1]).input_qspec_map[site[0]] = spec
        # torchao does not tell a quantizer whether it prepares for training, but it turns this
        # kind of spec into a fake quantizer only then.
        probe = pt2e.FixedQParamsQuantizationSpec(
            torch.int8, 1.0, 0, -128, 127, torch.per_tensor_affine
        )
        _annotation(model.graph.output_node()).output_qspec = probe
        return model

    def validate(self, model: GraphModule) -> None:
        """Every graph is valid: what has no rule has its inputs and outputs quantized."""

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        """Puts in our observers, which know of each other as those made from specs cannot."""
        output = model.graph.output_node()
        training = isinstance(observers.pop(output), FakeQuantizeBase)
        _annotation(output).output_qspec = None
        ours = self._observers(model, training)
        modules = {each: _simulating(each) if training else each for each in set(ours.values())}
        observers.update({site: modules[observer] for site, observer in ours.items()})

    def _observers(self, model: GraphModule, training: bool) -> dict[Site, Observer]:
        """The observer of each site, in the order in which torchao visits them."""
        placement = Placement(model.graph)
        grids = self._overridden_grids(placement)
        results = {placement.group(node) for node in model.graph.output_node().all_input_nodes}
        activations: dict[Node, Observer] = {}
        weights: dict[tuple[Node, Grid, int], WeightObserver] = {}
        sites: dict[Site, Observer] = {}

        def observer_of(node: Node) -> Observer:
            group = placement.group(node)
            if group not in activations:
                grid, layer = grids.get(group, self._scheme.activations), layer_name(group)
                if training:
                    activations[group] = ActivationObserver(grid, layer, _TRAINING_DECAY)
                elif self._method is min_max or group in results:  # the largest score matters most
                    activations[group] = ActivationObserver(grid, layer)
                else:
                    activations[group] = HistogramObserver(grid, layer, self._method)
            return activations[group]

        for node, operands in placement.operands.items():
            for operand in placement.rounded_operands(node):
                sites[operand, node] = observer_of(operand if operand in operands else node)
            entry = operators.weighted(node)
            if entry and operands == [argument(node, entry.input)]:
                source, layer = observer_of(operands[0]), layer_name(node)
                weight, bias = argument(node, entry.weight), argument(node, entry.bias)
                grid = (self._overrides.scheme_of(node) or self._scheme).weights
                scales = sites[weight, node] = weights.setdefault(
                    (weight, grid, entry.axis), WeightObserver(grid, layer, entry.axis)
                )
                offsets = None
                if bias and bias.meta["val"].ndim == 1:
                    offsets = sites[bias, node] = BiasObserver(BIAS, layer, source, scales)
                scales.uses.append((source, offsets))
            if operands and placement.is_rounded(node):
                sites[node] = observer_of(node)
        return sites

    def _overridden_grids(self, placement: Placement) -> dict[Node, Grid]:
        """An override holds for what a layer reads and writes; where two meet, the finer wins."""
        layers: dict[Grid, list[Node]] = {}
        for node, operands in placement.operands.items():
            if operands and node.op != "output" and (scheme := self._overrides.scheme_of(node)):
                layers.setdefault(scheme.activations, []).append(node)
        return {
            group: grid
            for grid in sorted(layers, key=lambda grid: grid.steps)
            for group in placement.boundary(layers[grid])
        }


def _annotation(node: Node) -> pt2e.QuantizationAnnotation:
    fresh = pt2e.QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
    return node.meta.setdefault(_ANNOTATION, fresh)


def _spec(observer: Observer) -> pt2e.QuantizationSpecBase:
    return pt2e.DerivedQuantizationSpec(
        derived_from=[],
        derive_qparams_fn=lambda _: observer.calculate_qparams(),
        dtype=observer.dtype,
        quant_min=observer.quant_min,
        quant_max=observer.quant_max,
        qscheme=observer.qscheme,
        ch_axis=observer.ch_axis,
    )


def _simulating(observer: Observer) -> torch.nn.Module:
    """Rounds while training. A bias is left alone: its steps are too fine to matter."""
    return observer if isinstance(observer, BiasObserver) else FakeQuantize(lambda **_: observer)
