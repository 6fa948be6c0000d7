"""The 1.5 dB rule, written apart from the product's own `verify`."""

import copy
import math

import torch
from torch.utils import _pytree as pytree


def outputs_of(model, samples):
    """One tensor for each output, stacked over the samples."""
    with torch.no_grad():
        rows = [[y.clone() for y in pytree.tree_leaves(model(*copy.deepcopy(x)))] for x in samples]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def snr_db(expected, actual):
    assert expected.shape == actual.shape
    noise = (expected.double() - actual.double()).square().sum().item()
    return 10 * math.log10(expected.double().square().sum().item() / noise) if noise else math.inf


def assert_faithful(model, quantized, artifact, samples):
    """Compiling loses at most 1.5 dB of what quantizing left. Returns the artifact's outputs."""
    results = [outputs_of(version, samples) for version in (model, quantized, artifact)]
    for index, (ideal, before, after) in enumerate(zip(*results, strict=True)):
        had, has = snr_db(ideal, before), snr_db(ideal, after)
        assert has >= had - 1.5, f"output {index}: {has:.1f} dB, was {had:.1f}"
    return results[-1]
