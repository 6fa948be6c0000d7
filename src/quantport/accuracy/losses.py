"""What quantizing does to each layer."""

from dataclasses import dataclass, field

from quantport.accuracy.ranges import RangeUse
from quantport.accuracy.tally import Tally
from quantport.report.verification import Agreement, LayerResult

CAUSES = ("weights", "rounding", "clipping")


@dataclass(eq=False)
class Loss:
    name: str
    module: str  # the key of `overrides` that sets the layer's scheme, if there is one
    bits: int | None  # of its result; None if that is not rounded
    weight_bits: int | None
    is_dynamic: bool  # whether its scale is chosen at run time
    tally: Tally  # its result against the float model's, with the errors of all earlier layers
    range: RangeUse | None
    shares: dict[str, float] = field(default_factory=dict)  # of the outputs' noise, by cause

    def result(self, exporting: Agreement | None) -> LayerResult:
        use = self.range
        fit = (use.saturated, use.used, use.flag) if use else (None, None, None)
        quantizing = self.tally.agreement()
        return LayerResult(self.name, self.bits, quantizing, exporting, self.shares, *fit)
