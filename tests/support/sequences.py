"""Judges models that take sequences, or keep state, by what compiling adds to their error."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import quantport as qp
from quantport import ir
from support.quantized import snr


class Model(nn.Module):
    """`function(self, *inputs)`, with the given layers and buffers and a flat result."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)
        self.eval()

    def forward(self, *inputs):
        return tuple(tree_leaves(self.function(self, *inputs)))


def whole(layer):
    """A model that returns the layer's output and its final state."""
    return Model(lambda m, x: m.layer(x), layer=layer)


def noise(*shapes, count=12):
    return [tuple(torch.randn(shape) for shape in shapes) for _ in range(count)]


@torch.no_grad()
def outputs(model, samples):
    """Each output, stacked over the samples in order."""
    rows = [[y.clone() for y in tree_leaves(model(*(x.clone() for x in xs)))] for xs in samples]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def assert_faithful(model, samples, scheme="a8w8", floor=25, target="reference", quantized=None):
    """The model compiles to integers, and loses at most 1.5 dB on what quantizing left."""
    quantized = quantized or qp.quantize(model, samples, scheme)
    artifact = qp.compile(quantized, samples[0], target=target, integer_only=True)
    versions = (copy.deepcopy(model), quantized, artifact)
    results = zip(*(outputs(each, samples) for each in versions), strict=True)
    for index, (ideal, simulated, actual) in enumerate(results):
        had, has = (snr(ideal.double(), each) for each in (simulated, actual))
        assert had >= floor, f"output {index}: quantizing leaves {had:.1f} dB"
        assert has >= had - 1.5, f"output {index}: {has:.1f} dB, was {had:.1f}"
    return artifact


def loops(artifact):
    return [node for node in artifact._build.graph.nodes if isinstance(node.op, ir.Scan)]
