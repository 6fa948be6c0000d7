"""Correct builds pass, and a fault planted at each stage is found and named."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import quantport as qp
from quantport import ir
from quantport.pytorch.capture import capture
from quantport.report import verify
from quantport.targets import c as c_target
from quantport.targets import find_target, integer
from quantport.targets.interface import Request
from support.quantized import Lambda


def noise(count, *shape):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(1, *shape, generator=generator),) for _ in range(count)]


def captured(model, samples):
    return capture(qp.quantize(model, samples), samples[0])


def build_of(program, target="reference"):
    return find_target(target).build(Request(program, target, "model"))


IMAGES = noise(6, 3, 6, 6)


@cache
def classifier():
    torch.manual_seed(0)
    model = Lambda(
        lambda m, x: m.head(m.last(m.middle(m.stem(x).relu()).relu()).flatten(1)),
        stem=nn.Conv2d(3, 5, 3, padding=1),
        middle=nn.Conv2d(5, 6, 3),
        last=nn.Conv2d(6, 4, 1),
        head=nn.Linear(64, 10),
    )
    return captured(model, IMAGES)


def with_fault(graph, layer, fault):
    def planted(node):
        if isinstance(node.op, ir.Scan):
            return replace(node, op=replace(node.op, body=with_fault(node.op.body, layer, fault)))
        hit = node.layer == layer and isinstance(node.op, ir.Conv)
        return replace(node, op=fault(node.op)) if hit else node

    return replace(graph, nodes=list(map(planted, graph.nodes)))


def plant_in_lowering(monkeypatch, change):
    lower = integer.lower

    def faulty(program):
        lowered = lower(program)
        return replace(lowered, graph=change(lowered.graph))

    monkeypatch.setattr(integer, "lower", faulty)


def one_weight(conv):
    weight = conv.weight.copy()
    weight.flat[weight.argmax()] *= -1
    return replace(conv, weight=weight)


def weaker(conv):
    return replace(conv, weight=(conv.weight * 0.95).round().astype(conv.weight.dtype))


def zero_point(conv):
    """Never more than the one step that rounding may give."""
    return replace(conv, rescale=replace(conv.rescale, zero_point=conv.rescale.zero_point + 1))


def multiplier(conv):
    return replace(
        conv, rescale=replace(conv.rescale, multiplier=conv.rescale.multiplier * 9 // 10)
    )


@pytest.mark.parametrize("target", ["reference", "c", "cortex-m4"])
def test_a_correct_build_passes(target):
    result = verify(build_of(classifier(), target), IMAGES)
    assert result.ok
    names = [layer.name for layer in result.layers]
    assert names == ["x", "stem", "middle", "last", "head"]
    assert result.outputs[0].exporting.snr_db > 40
    assert str(result).startswith("OK: the target agrees with the quantized PyTorch model on 6 sa")


@pytest.mark.parametrize("fault", [one_weight, zero_point, multiplier])
@pytest.mark.parametrize("layer", ["stem", "last", "head"])
def test_a_fault_in_lowering(layer, fault, monkeypatch):
    plant_in_lowering(monkeypatch, lambda graph: with_fault(graph, layer, fault))
    result = verify(build_of(classifier()), IMAGES)
    assert not result.ok
    assert not result
    assert str(result).startswith("MISMATCH")
    assert f"First departure: {layer}." in str(result)
    assert "lowering" in result.departure.cause


def test_a_wrong_output_scale(monkeypatch):
    plant_in_lowering(
        monkeypatch,
        lambda g: replace(g, outputs=[replace(p, scale=p.scale * 1.1) for p in g.outputs]),
    )
    assert verify(build_of(classifier()), IMAGES).departure.layer == "head"


@pytest.mark.parametrize("layer", ["stem", "middle", "head"])
def test_a_fault_in_a_pass(layer, monkeypatch):
    optimize = integer.optimize
    monkeypatch.setattr(integer, "optimize", lambda g: with_fault(optimize(g), layer, one_weight))
    departure = verify(build_of(classifier()), IMAGES).departure
    assert departure.layer == layer
    assert "a pass" in departure.cause


@pytest.mark.parametrize(
    ("target", "layer"), [("c", "stem"), ("cortex-m4", "middle"), ("c", "head")]
)
def test_a_fault_in_the_generated_code(target, layer, monkeypatch):
    generate = c_target.generate
    monkeypatch.setattr(
        c_target, "generate", lambda g, *a, **k: generate(with_fault(g, layer, zero_point), *a, **k)
    )
    departure = verify(build_of(classifier(), target), IMAGES).departure
    assert departure.layer == layer
    assert "its code" in departure.cause


def test_one_wrong_bit_on_one_sample():
    build = build_of(classifier())
    execute, calls = build.execute, iter(range(100))
    build.execute = lambda inputs: [y ^ np.int8(next(calls) == 4) for y in execute(inputs)]
    departure = verify(build, IMAGES).departure
    assert departure.layer is None
    assert "sample 4" in departure.cause


def test_a_fault_in_the_rewritten_graph():
    program = classifier()
    other = captured(Lambda(lambda _, x: x.flatten(1)[:, :10] * 3), IMAGES)
    mixed = replace(program, original=other.original)
    assert not verify(build_of(mixed), IMAGES).ok


def test_rounding_that_accumulates_is_no_fault(monkeypatch):
    def rounds_otherwise(conv):
        """By a sixteenth of a step at most."""
        nudged = conv.rescale.multiplier - (conv.rescale.multiplier >> 12)
        return replace(conv, rescale=replace(conv.rescale, multiplier=nudged))

    plant_in_lowering(monkeypatch, lambda graph: with_fault(graph, "0", rounds_otherwise))
    layers = []
    for _ in range(20):
        layers += [nn.Conv1d(8, 8, 3, padding=1, bias=False), nn.ReLU()]
        nn.init.kaiming_normal_(layers[-2].weight)
    samples = noise(4, 8, 32)
    program = captured(nn.Sequential(*layers).eval(), samples)
    result = verify(build_of(program), samples)
    output = result.outputs[0].exporting
    assert output.largest_difference > 2.5 * output.step
    assert result.ok


@pytest.mark.parametrize("layer", ["stem", "last"])
def test_a_fault_in_tosa(layer, monkeypatch):
    from quantport.targets.tosa import target

    translate = target.translate
    monkeypatch.setattr(target, "translate", lambda g: translate(with_fault(g, layer, one_weight)))
    assert verify(build_of(classifier(), "tosa"), IMAGES).departure.layer == layer


@pytest.mark.quick("a8w8-1")
@pytest.mark.parametrize(("scheme", "gain"), [("a8w8", 1), ("a16w8", 8)])
def test_a_recurrent_layer_rounds_inside(scheme, gain, monkeypatch):
    """With large weights it amplifies that rounding many times over, which is still no fault."""
    model = Lambda(
        lambda m, x: m.head(m.gru(x)[0]),
        gru=nn.GRU(8, 32, batch_first=True),
        head=nn.Linear(32, 4),
    )
    for parameter in model.gru.parameters():
        parameter.data *= gain
    samples = noise(2, 40, 8)
    quantized = qp.quantize(model, samples, scheme)
    assert qp.compile(quantized, samples[0], target="reference").verify(samples).ok
    if gain == 1:
        plant_in_lowering(monkeypatch, lambda graph: with_fault(graph, "gru", weaker))
        result = qp.compile(quantized, samples[0], target="reference").verify(samples)
        assert result.departure.layer == "gru"


@pytest.mark.parametrize("layer", ["stem", "middle"])
def test_layers_with_no_fixed_rounding_are_told_apart(layer, monkeypatch):
    model = Lambda(
        lambda m, x: m.head(m.middle(m.stem(x).flatten(1)).relu()),
        stem=nn.Conv2d(3, 2, 3),
        middle=nn.Linear(32, 16),
        head=nn.Linear(16, 4),
    )
    program = capture(qp.quantize(model, IMAGES, "8da4w"), IMAGES[0])
    assert verify(build_of(program), IMAGES).ok
    plant_in_lowering(monkeypatch, lambda graph: with_fault(graph, layer, one_weight))
    assert verify(build_of(program), IMAGES).departure.layer == layer


def streaming():
    def forward(m, x):
        window = torch.cat([m.history, x], 2)
        m.history.copy_(window[..., -2:])
        return m.conv(window)

    return Lambda(forward, conv=nn.Conv1d(2, 4, 3), history=torch.zeros(1, 2, 2))


def test_state_starts_afresh_whatever_ran_before():
    samples = noise(5, 2, 4)
    quantized = qp.quantize(streaming(), samples)
    artifact = qp.compile(quantized, samples[0], target="c")
    first = artifact(*samples[0])
    quantized(*samples[1])
    history = quantized.history.clone()
    assert artifact.verify(samples).ok
    assert torch.equal(artifact(*samples[0]), first)
    assert torch.equal(quantized.history, history)


def test_state_that_is_not_carried(monkeypatch):
    plant_in_lowering(
        monkeypatch, lambda g: replace(g, states=[replace(s, next=s.current) for s in g.states])
    )
    samples = noise(3, 2, 4)
    program = captured(streaming(), samples)
    assert not verify(build_of(program), samples).ok


def test_float_layers(monkeypatch):
    model = Lambda(lambda m, x: m.linear(x), linear=nn.Linear(20, 7))
    samples = noise(8, 20)
    program = capture(model, samples[0])
    result = verify(build_of(program, "c"), samples)
    assert result.ok
    assert result.outputs[0].exporting.step is None
    for wrong in (1.01, math.nan):
        with monkeypatch.context() as patch:

            def scaled(conv, wrong=wrong):
                return replace(conv, weight=conv.weight * np.float32(wrong))

            plant_in_lowering(patch, lambda graph, f=scaled: with_fault(graph, "linear", f))
            assert verify(build_of(program), samples).departure.layer == "linear"


def test_integer_outputs(monkeypatch):
    samples = [(torch.arange(12, dtype=torch.int32).reshape(1, 3, 4),)]
    program = capture(Lambda(lambda _, x: x.flatten(1)[:, 2:6]), samples[0])
    assert verify(build_of(program), samples).outputs[0].exporting.snr_db == math.inf
    other = integer.lower(capture(Lambda(lambda _, x: x.flatten(1)[:, 3:7]), samples[0]))
    plant_in_lowering(monkeypatch, lambda _: other.graph)
    assert "4 of its 4 integers differ" in verify(build_of(program), samples).departure.cause


def test_no_samples():
    with pytest.raises(qp.QuantportError, match="is empty"):
        verify(build_of(classifier()), [])
