"""The result of a verification."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from quantport.report.text import difference_text, paragraph, printable, quoted, table

_COSTLY, _MOST_COSTLY = 0.05, 3


@dataclass(frozen=True)
class Agreement:
    """How two versions of a tensor compare, over all the samples."""

    identical: float  # the fraction of its elements
    largest_difference: float  # in real numbers
    step: float | None  # between two codes; None where it is not quantized
    snr_db: float  # infinite where all are identical

    def cells(self) -> list[str]:
        # Rounded down, so that only a perfect match reads 100%.
        identical = f"{int(self.identical * 1000) / 10}%"
        return [identical, difference_text(self.largest_difference, self.step)]

    def noise(self) -> str:
        return "exact" if self.snr_db == math.inf else f"{self.snr_db:.1f} dB"


@dataclass(frozen=True)
class OutputResult:
    """End to end, so the differences of all layers have added up."""

    name: str
    quantizing: Agreement | None  # the quantized model against the float one, if that is known
    exporting: Agreement  # the target against the quantized model
    total: Agreement | None  # the target against the float model


@dataclass(frozen=True)
class LayerResult:
    name: str
    bits: int | None  # of its result; None if that is not rounded
    quantizing: Agreement  # against the float model, with the errors of all earlier layers
    exporting: Agreement | None  # the target's layer against the judge's, on the same input
    shares: Mapping[str, float]  # of the outputs' noise: from `weights`, `rounding`, `clipping`
    saturated: float | None  # the fraction of its values that lie outside its range
    range_used: float | None
    flag: str | None  # "saturated" or "wasted"

    @property
    def share(self) -> float:
        return sum(self.shares.values())


@dataclass(frozen=True)
class Accuracy:
    """The fraction of the labels that each version of the model has right."""

    labels: int
    original: float | None
    quantized: float
    target: float


@dataclass(frozen=True)
class Advice:
    text: str
    share: float  # of the outputs' noise that it addresses
    options: Mapping[str, Any]  # for `quantize`; empty if no option does it

    def spellings(self) -> Iterator[str]:
        """Each option as Python spells it, and as the command does."""
        for name, value in self.options.items():
            yield f"{name}={value!r}"
            if name == "overrides":
                yield " ".join(f"--override {shlex.quote('='.join(x))}" for x in value.items())
            else:
                yield f"--{name} {value}"


@dataclass(frozen=True)
class Departure:
    layer: str | None  # None where it cannot be pinned on one
    cause: str


@dataclass(frozen=True, repr=False)
class Verification:
    samples: int  # how many calls were compared
    is_batched: bool
    outputs: tuple[OutputResult, ...]
    layers: tuple[LayerResult, ...]
    departure: Departure | None  # the first
    accuracy: Accuracy | None
    advice: tuple[Advice, ...]
    has_float_model: bool
    notes: tuple[str, ...]  # on how it was done
    judge: str = "the quantized PyTorch model"  # what the target was compared with

    @property
    def ok(self) -> bool:
        """Whether the target computes what the quantized model does, however accurate that is."""
        return self.departure is None

    @property
    def costliest(self) -> tuple[LayerResult, ...]:
        """The few layers that make the most noise of quantizing, from the worst down."""
        ranked = sorted(self.layers, key=lambda layer: -layer.share)[:_MOST_COSTLY]
        return tuple(layer for layer in ranked if layer.share >= min(_COSTLY, ranked[0].share or 1))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        advice = []
        for each in self.advice:
            advice.append(paragraph(each.text, "- "))
            advice += [f"    {printable(spelling)}" for spelling in each.spellings()]
        parts = [
            paragraph(self.verdict()),
            table(self.output_rows(), "<>>>>>"),
            table(self._layer_rows(), "<>>>>>>><") if self.layers else "",
            "\n".join(map(paragraph, self.findings())),
            "\n".join(["What to try, for more accuracy:", *advice]) if advice else "",
            paragraph(" ".join(self.notes)),
        ]
        return "\n\n".join(filter(None, parts))

    def verdict(self) -> str:
        nouns = ("batch", "batches") if self.is_batched else ("sample", "samples")
        model = f"{self.judge} on {self.samples:,} {nouns[self.samples != 1]}"
        if self.departure is None:
            return f"OK: the target agrees with {model}."
        layer = self.departure.layer
        where = "No single layer was found" if layer is None else f"First departure: {layer}"
        return (
            f"MISMATCH: the target departs from {model}. {where}. {self.departure.cause} "
            "Please report this with the model."
        )

    def findings(self) -> list[str]:
        """What quantizing costs, in sentences."""
        found = []
        if right := self.accuracy:
            first = "float" if self.has_float_model else "unrounded"
            original = "" if right.original is None else f"{right.original:.2%} {first}, "
            others = f"{right.quantized:.2%} quantized, {right.target:.2%} on the target"
            found.append(f"Accuracy on {right.labels:,} labels: {original}{others}.")
        if worst := [_cost(layer) for layer in self.costliest]:
            found.append(f"Quantizing adds the most noise at {', '.join(worst)}.")
        for flag in ("saturated", "wasted"):
            if names := dict.fromkeys(layer.name for layer in self.layers if layer.flag == flag):
                found.append(f"{flag.capitalize()} ranges: {quoted(names)}.")
        return found

    def output_rows(self) -> list[list[str]]:
        rows = [["Output", "Quantizing", "Exporting", "Total", "Identical", "Largest difference"]]
        for y in self.outputs:
            noises = (x.noise() if x else "-" for x in (y.quantizing, y.exporting, y.total))
            rows.append([y.name, *noises, *y.exporting.cells()])
        return rows

    def _layer_rows(self) -> list[list[str]]:
        quantizing = ["Bits", "To float", "Noise share", "Saturated", "Range used"]
        rows = [["Layer", *quantizing, "Target identical", "Largest", ""]]
        for x in self.layers:
            fit = _percent(x.saturated, 2), _percent(x.range_used, 0)
            target = x.exporting.cells() if x.exporting else ["-", "-"]
            noise = x.quantizing.noise(), _percent(x.share, 1)
            rows.append([x.name, str(x.bits or "-"), *noise, *fit, *target, x.flag or ""])
        return rows


def _cost(layer: LayerResult) -> str:
    cause = max(layer.shares, key=layer.shares.__getitem__)
    return f"'{layer.name}' ({layer.share:.0%}, mostly {cause})"


def _percent(share: float | None, decimals: int) -> str:
    return "-" if share is None else f"{share:.{decimals}%}"
