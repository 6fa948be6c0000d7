"""Compares the float model, the quantized one and the target."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from quantport.errors import QuantportError
from quantport.pytorch.origins import Snapshot
from quantport.pytorch.samples import Samples, Slot, batches, items
from quantport.report.accuracy import Loss, advise, labels_in, measure_losses, score
from quantport.report.agreement import Findings, check_target, walked_graph
from quantport.report.layers import Layer, layers_of, module_of
from quantport.report.replay import Calls
from quantport.report.tally import tallies
from quantport.report.verification import Accuracy, LayerResult, OutputResult, Verification
from quantport.targets.interface import Build

_NO_FLOAT_MODEL = (
    "There is no float model to compare with, so the quantized one stands in for it with its "
    "activations unrounded, and the error of the weights is left out. Pass float_model, or "
    "--float-model, to include it."
)


@torch.inference_mode(False)
def verify(
    build: Build, samples: Samples, origin: Snapshot | None = None, labels: Any = None
) -> Verification:
    """Runs the samples in order from the initial state, and resets the build afterwards."""
    names = [spec.name for spec in build.inputs]
    given = list(items(samples, names, "samples"))  # a shuffling loader can be read only once
    examples = zip(names, build.request.program.examples, strict=True)
    inputs = list(batches(given, [Slot(name, tuple(x.shape), x.dtype) for name, x in examples]))
    graph = walked_graph(build)
    layers = layers_of(graph)
    losses, ideal = measure_losses(graph, layers, origin, inputs)
    found = check_target(build, {layer: loss.tally.noise for layer, loss in losses.items()}, inputs)

    notes = [found.method, *([] if origin else [_NO_FLOAT_MODEL])]
    accuracy = None
    try:
        labelled = given if labels is None else items(labels, ["labels"], "labels")
        parts = [item.labels if labels is None else item.values[0] for item in labelled]
        if (classes := labels_in(parts)) is not None:
            count, shares = score(classes, [ideal, found.quantized, found.actual])
            accuracy = Accuracy(count, *shares)
    except QuantportError as error:
        if labels is not None:
            raise
        notes.append(f"Accuracy is not given: {error}.")
    return Verification(
        samples=len(inputs),
        is_batched=inputs[0][0].ndim > 1 and len(inputs[0][0]) > 1,
        outputs=tuple(_outputs(build, layers[-len(build.outputs) :], ideal, found)),
        layers=tuple(_layers(losses, found)),
        departure=found.departure,
        accuracy=accuracy,
        advice=advise(losses),
        has_float_model=origin is not None,
        notes=tuple(notes),
    )


def _outputs(
    build: Build, layers: list[Layer], ideal: Calls, found: Findings
) -> Iterator[OutputResult]:
    steps = [spec.scale or layer.step for spec, layer in zip(build.outputs, layers, strict=True)]
    pairs = (ideal, found.quantized), (found.quantized, found.actual), (ideal, found.actual)
    for spec, *three in zip(build.outputs, *(tallies(*pair, steps) for pair in pairs), strict=True):
        yield OutputResult(spec.name, *(tally.agreement() for tally in three))


def _layers(losses: Mapping[Layer, Loss], found: Findings) -> Iterator[LayerResult]:
    """Without the reshapes and the like that change no value."""
    blamed = found.departure.layer if found.departure else None
    for layer, loss in losses.items():
        use = loss.range
        is_own = layer.calls and (module_of(layer.head)[1] or layer.name == blamed)
        is_idle = layer.only_moves and not (use and not use.is_exact)
        if is_idle and not is_own and sum(loss.shares.values()) < 0.001:
            continue
        yield LayerResult(
            name=layer.name,
            bits=layer.bits,
            quantizing=loss.tally.agreement(),
            exporting=found.layers.get(layer),
            shares=loss.shares,
            saturated=use.saturated if use else None,
            range_used=use.used if use else None,
            flag=use.flag if use else None,
        )
