"""The torchao quantizer: puts an observer on every tensor that becomes integers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantize, FakeQuantizeBase
from torchao.quantization.pt2e import quantizer as pt2e

from quantport.errors import QuantportError
from quantport.pytorch.compat import finished_annotation
from quantport.pytorch.nodes import layer_name
from quantport.pytorch.quantization.batch_norm import check_earlier_folding, fold_batch_norms
from quantport.pytorch.quantization.compounds import open_compounds
from quantport.pytorch.quantization.dynamic import GroupObserver, TokenObserver
from quantport.pytorch.quantization.observers import BiasObserver, Observer
from quantport.pytorch.quantization.overrides import Overrides, Selector
from quantport.pytorch.quantization.ranges import METHODS
from quantport.pytorch.quantization.recurrent import rewrite_recurrence
from quantport.pytorch.quantization.rewrites import simplify
from quantport.pytorch.quantization.rms_norm import fuse_rms_norms
from quantport.pytorch.quantization.schemes import scheme_named
from quantport.pytorch.quantization.sites import Settings, Site, Sites

DEFAULT_RANGES = "min-max"
DEFAULT_GROUP_SIZE = 32
_ANNOTATION = "quantization_annotation"


class Quantizer(pt2e.Quantizer):
    """Annotates an exported model for `prepare_pt2e` or `prepare_qat_pt2e`.

    Args:
        scheme: `a8w8`, `a16w8`, `a8w4` or `8da4w`.
        overrides: other schemes for chosen modules, by name or class.
        ranges: how calibration chooses a range: `min-max`, `percentile` or `least-error`.
        group_size: the most weights that share a scale at `8da4w`.
    """

    def __init__(
        self,
        scheme: str = "a8w8",
        *,
        overrides: Mapping[Selector, str] | None = None,
        ranges: str = DEFAULT_RANGES,
        group_size: int = DEFAULT_GROUP_SIZE,
    ) -> None:
        if ranges not in METHODS:
            raise QuantportError(f"unknown ranges {ranges!r}; choose one of {', '.join(METHODS)}")
        if not isinstance(group_size, int) or group_size < 2:
            raise QuantportError(f"group_size is {group_size!r}; give an integer of at least 2")
        self._settings = Settings(
            scheme_named(scheme), Overrides(overrides or {}), METHODS[ranges], group_size
        )

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Rewrites the graph in the operators that we annotate. Safe to call twice."""
        if not model.meta.get("quantport_transformed"):
            check_earlier_folding(model)
            self._settings.overrides.check(model.graph)
        for write in simplify(model.graph):
            raise QuantportError(
                f"layer '{layer_name(write)}' writes in place to a view or a buffer; "
                "call run_decompositions({}) on the exported program before preparing it"
            )
        open_compounds(model.graph)
        rewrite_recurrence(model.graph)
        fuse_rms_norms(model.graph)
        fold_batch_norms(model)
        model.graph.eliminate_dead_code()
        model.recompile()
        model.meta["quantport_transformed"] = True
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        first_sites: dict[Observer, Site] = {}
        for site, observer in Sites(model.graph, self._settings, False).observers.items():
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
        """Swaps in our observers. They refer to each other, which a spec cannot express."""
        output = model.graph.output_node()
        training = isinstance(observers.pop(output), FakeQuantizeBase)
        _annotation(output).output_qspec = None
        ours = Sites(model.graph, self._settings, training).observers
        modules = {each: _simulating(each) if training else each for each in set(ours.values())}
        observers.update({site: modules[observer] for site, observer in ours.items()})


def _annotation(node: Node) -> pt2e.QuantizationAnnotation:
    if _ANNOTATION not in node.meta:
        node.meta[_ANNOTATION] = finished_annotation()
    return node.meta[_ANNOTATION]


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
    """Adds fake quantization for training. A bias needs none, and `8da4w` has its own."""
    if isinstance(observer, BiasObserver | TokenObserver | GroupObserver):
        return observer
    return FakeQuantize(lambda **_: observer)
