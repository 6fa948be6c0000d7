"""A fault in a target that has no IR is found too, and named."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

import quantport as qp
from quantport.pytorch.nodes import layer_name
from quantport.targets import Target
from support.quantized import Lambda

SAMPLES = torch.randn(6, 3, 5, 5, generator=torch.Generator().manual_seed(0))


@cache
def quantized():
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.head(m.middle(m.stem(x).relu()).flatten(1)),
        stem=nn.Conv2d(3, 4, 3),
        middle=nn.Conv2d(4, 4, 1),
        head=nn.Linear(36, 5),
    )
    return qp.quantize(model, SAMPLES)


def plant(monkeypatch, layer, when=lambda exported: True):
    """The target gets the layer's weights with one sign flipped, and says nothing."""
    build = Target.build

    def faulty(self, request):
        exported = copy.copy(request.program.exported)
        if when(exported):
            call = next(node for node in exported.graph.nodes if layer_name(node) == layer)
            name = exported.graph_signature.inputs_to_buffers[call.args[1].args[0].name]
            weight = exported.state_dict[name].clone()
            weight.view(-1)[weight.argmax()] *= -1
            exported._state_dict = exported.state_dict | {name: weight}
        built = build(self, replace(request, program=replace(request.program, exported=exported)))
        built.request = request
        return built

    monkeypatch.setattr(Target, "build", faulty)


def verified(target):
    return qp.compile(quantized(), (SAMPLES[:1],), target=target).verify(SAMPLES)


@pytest.mark.parametrize("target", ["onnx", "executorch", "cadence"])
def test_the_layer_at_fault_and_no_other(target, monkeypatch):
    plant(monkeypatch, "middle")
    result = verified(target)
    assert result.departure.layer == "middle"
    steps = {
        x.name: round(x.exporting.largest_difference / x.exporting.step) for x in result.layers
    }
    assert [name for name in steps if steps[name] > 1] == ["middle"]


def test_a_correct_build_passes():
    result = verified("onnx")
    assert result.ok
    assert all(layer.exporting.identical > 0.9 for layer in result.layers)


def test_a_fault_that_hides_when_its_layer_is_watched(monkeypatch):
    """As a wrong fusion would, which a further output prevents."""
    plant(monkeypatch, "stem", lambda exported: len(exported.graph_signature.user_outputs) < 3)
    assert verified("onnx").departure.layer == "stem"
