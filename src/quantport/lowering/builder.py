"""Writes the IR of one layer of a model."""

from dataclasses import dataclass

from quantport import ir
from quantport.errors import QuantportError


@dataclass(eq=False)
class LayerBuilder(ir.Builder):
    """Knows the shape of the layer's result, and words the errors that blame the layer."""

    graph: ir.Graph
    layer: str
    shape: ir.Shape  # of the first result
    operator: str  # as the source names it

    def refusal(self, cause: str, way_out: str) -> QuantportError:
        return QuantportError(f"layer {self.layer!r} ({self.operator}): {cause}. {way_out}.")

    def emit(self, op: ir.Op, *inputs: ir.Tensor) -> ir.Tensor:
        try:
            return super().emit(op, *inputs)
        except ir.InvalidGraph as error:
            cause = f"it is outside the limits of the integer kernels ({error})"
            raise self.refusal(cause, "Split it into smaller layers") from error

    def result(self, x: ir.Tensor) -> ir.Tensor:
        """`x` in the shape of the layer's result."""
        return self.reshape(x, self.shape)
