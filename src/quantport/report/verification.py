"""The result of a verification."""

from dataclasses import dataclass

from quantport.report.text import paragraph, table


@dataclass(frozen=True)
class Agreement:
    """How one tensor compares with the quantized PyTorch graph's, over all the samples."""

    name: str
    identical: float  # the fraction of its elements
    largest_difference: float  # in real numbers
    step: float | None  # between two codes; None where it is not quantized
    snr_db: float  # infinite where all are identical


@dataclass(frozen=True)
class Departure:
    layer: str | None  # None where it cannot be pinned on one
    cause: str


@dataclass(frozen=True, repr=False)
class Verification:
    samples: int
    outputs: tuple[Agreement, ...]  # end to end, so rounding differences have added up
    layers: tuple[Agreement, ...]  # each on the same input as PyTorch's; only for IR targets
    departure: Departure | None  # the first

    @property
    def ok(self) -> bool:
        return self.departure is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        samples = f"{self.samples:,} sample{'s' * (self.samples != 1)}"
        rows = [["Output", "Identical", "Largest difference", "Signal to noise"]]
        rows += [_row(output) for output in self.outputs]
        verdict = "OK: the target agrees with" if self.ok else "MISMATCH: the target departs from"
        lines = [f"{verdict} the quantized PyTorch model on {samples}.", table(rows, "<>>>")]
        return "\n".join([*lines, paragraph(self._explanation())])

    def _explanation(self) -> str:
        if self.departure:
            layer, cause = self.departure.layer, self.departure.cause
            where = "No single layer was found" if layer is None else f"First departure: {layer}"
            return f"{where}. {cause} Please report this with the model."
        if self.layers:
            return (
                "Each layer, given the same input, equals PyTorch's but for rounding, and the "
                "target equals the reference bit for bit."
            )
        return "The outputs differ by no more than rounding explains."


def _row(agreement: Agreement) -> list[str]:
    # Rounded down, so that only a perfect match reads 100%.
    identical = f"{int(agreement.identical * 1000) / 10}%"
    largest = difference_text(agreement.largest_difference, agreement.step)
    noise = "exact" if agreement.identical == 1 else f"{agreement.snr_db:.1f} dB"
    return [agreement.name, identical, largest, noise]


def difference_text(difference: float, step: float | None) -> str:
    if step is None:
        return f"{difference:.3g}"
    steps = f"{difference / step:,.0f}"
    return f"{steps} step{'s' * (steps != '1')}"
