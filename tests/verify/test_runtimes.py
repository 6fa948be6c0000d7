"""A fault in a target that has no IR is found too, and named."""

import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

import quantport as qp
from quantport.pytorch.exporters.common import ExportedBuild
from quantport.pytorch.nodes import layer_name
from quantport.pytorch.source import TorchSource
from quantport.targets import Target
from support.quantized import Lambda
from support.targets import compiled

SAMPLES = torch.randn(6, 3, 5, 5, generator=torch.Generator().manual_seed(0))


@cache
def source():
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.head(m.middle(m.stem(x).relu()).flatten(1)),
        stem=nn.Conv2d(3, 4, 3),
        middle=nn.Conv2d(4, 4, 1),
        head=nn.Linear(36, 5),
    )
    return TorchSource(qp.quantize(model, SAMPLES), (SAMPLES[:1],))


def plant(monkeypatch, layer, when=lambda exported: True):
    """The target gets the layer's weights with one sign flipped, and says nothing."""
    build = Target.build

    def faulty(self, program, request):
        exported = copy.copy(program.exported)
        if when(exported):
            call = next(node for node in exported.graph.nodes if layer_name(node) == layer)
            name = exported.graph_signature.inputs_to_buffers[call.args[1].args[0].name]
            weight = exported.state_dict[name].clone()
            weight.view(-1)[weight.argmax()] *= -1
            exported._state_dict = exported.state_dict | {name: weight}
        return build(self, replace(program, exported=exported), request)

    monkeypatch.setattr(Target, "build", faulty)


def verified(target):
    return compiled(source(), target).verify(SAMPLES)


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


class EagerBuild(ExportedBuild):
    """Stands in for an exporter, where a search needs many builds."""

    reset = files = costs = lambda *_: None

    def __init__(self, program, request):
        super().__init__(program, request)
        self.module = program.exported.module()

    def run(self, inputs):
        outputs = self.module(*map(torch.from_numpy, inputs))
        return [y.numpy() for y in (outputs if isinstance(outputs, tuple) else [outputs])]


def test_a_fault_that_hides_when_its_layer_is_watched(monkeypatch):
    """As a wrong fusion would, which a further output prevents."""
    monkeypatch.setattr(Target, "build", lambda _, *arguments: EagerBuild(*arguments))
    plant(monkeypatch, "stem", lambda exported: len(exported.graph_signature.user_outputs) < 3)
    assert verified("onnx").departure.layer == "stem"
