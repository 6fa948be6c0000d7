"""Does the target agree? Each source brings a `Judge` of what its model should compute."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantport.accuracy.labels import score
from quantport.accuracy.tally import Calls, tallies
from quantport.errors import QuantportError
from quantport.formats.samples import Inputs, SampleReader, Samples, Slot
from quantport.report import verification as results
from quantport.targets.interface import Build


@dataclass
class Findings:
    """Outputs are real numbers, not codes."""

    expected: Calls  # the judge's outputs
    actual: Calls  # the target's
    steps: Sequence[float | None]  # between two codes of each output
    departure: results.Departure | None
    notes: Sequence[str]
    ideal: Calls | None = None  # the outputs without rounding, where the judge can tell
    layers: Sequence[results.LayerResult] = ()
    advice: Sequence[results.Advice] = ()
    has_float_model: bool = False


class Judge(ABC):
    """Knows what one build should compute."""

    name: str  # completes "the target agrees with ..."
    build: Build
    reader: SampleReader
    slots: Sequence[Slot]

    @abstractmethod
    def examine(self, inputs: Sequence[Inputs]) -> Findings:
        """Runs the samples in order from the initial state, and resets the build afterwards."""


def verify(judge: Judge, samples: Samples, labels: Any = None) -> results.Verification:
    reader, names = judge.reader, [slot.name for slot in judge.slots]
    given = list(reader.items(samples, names, "samples"))  # a shuffling loader is read only once
    inputs = list(reader.batches(given, judge.slots))
    found = judge.examine(inputs)

    accuracy, notes = None, tuple(found.notes)
    try:
        labelled = given if labels is None else reader.items(labels, ["labels"], "labels")
        parts = [item.labels if labels is None else item.values[0] for item in labelled]
        if (classes := reader.labels(parts)) is not None:
            versions = [found.ideal or found.expected, found.expected, found.actual]
            count, (original, *others) = score(classes, versions)
            accuracy = results.Accuracy(count, original if found.ideal else None, *others)
    except QuantportError as error:
        if labels is not None:
            raise
        notes += (f"Accuracy is not given: {error}.",)

    def agreements(expected: Calls | None, actual: Calls) -> list[Any]:
        if expected is None:
            return [None] * len(found.steps)
        return [tally.agreement() for tally in tallies(expected, actual, found.steps)]

    quantizing = agreements(found.ideal, found.expected)
    exporting, total = (agreements(x, found.actual) for x in (found.expected, found.ideal))
    names = [spec.name for spec in judge.build.outputs]
    return results.Verification(
        samples=len(inputs),
        is_batched=inputs[0][0].ndim > 1 and len(inputs[0][0]) > 1,
        outputs=tuple(map(results.OutputResult, names, quantizing, exporting, total)),
        layers=tuple(found.layers),
        departure=found.departure,
        accuracy=accuracy,
        advice=tuple(found.advice),
        has_float_model=found.has_float_model,
        notes=notes,
        judge=judge.name,
    )
