"""Dynamic quantization: each token's scale is computed on the chip, in float."""

import numpy as np

from quantport import ir
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.floats import small_integer
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Floats, Quantized, Value

PARTIAL_SUM_BYTES = 16 * 1024  # wider layers run a tile of outputs at a time


class PerToken(Value):
    """`steps * scales`: int16 codes less their zero points, and a float for each row."""

    def __init__(self, b: LayerBuilder, steps: ir.Tensor, scales: ir.Tensor) -> None:
        self.b, self.steps, self.scales, self.shape = b, steps, scales, steps.shape

    def quantize(self, qparams: QParams) -> ir.Tensor:
        return Floats(self.b, self.floats()).quantize(qparams)

    def floats(self) -> ir.Tensor:
        return self.b.map(lambda step, unit: step.cast(ir.FLOAT32) * unit, self.steps, self.scales)

    def linear(
        self, b: LayerBuilder, weights: np.ndarray, units: np.ndarray, bias: Value | None
    ) -> Value:
        """An integer sum for each block of weights that shares a scale, added up in float."""
        outputs, blocks, size = weights.shape
        rows = self.steps.size // (blocks * size)
        steps = b.reshape(self.steps, (1, 1, rows, blocks * size))
        width = max(16, PARTIAL_SUM_BYTES // (4 * rows * blocks))
        tiles = []
        for start in range(0, outputs, width):
            tile, scales = (part[start : start + width].swapaxes(0, 1) for part in (weights, units))
            tile = tile.reshape(-1, 1, 1, size)
            conv = ir.Conv(tile, np.zeros(len(tile), np.int64), ir.Window(), blocks)
            sums = b.reshape(b.add(conv, steps), (rows, *scales.shape[:2]))
            scaled = (sums, ir.Tensor.constant(scales[..., 0]))
            tiles.append(b.reduce("sum", [1], lambda x, unit: x.cast(ir.FLOAT32) * unit, *scaled))
        operands = ir.Operands()
        total = operands.read(b.result(b.concat(tiles, 2))) * operands.read(self.scales)
        return Floats(b, operands.map(b, total + operands.read(bias.floats()) if bias else total))


def _codes(b: LayerBuilder, low: int, high: int) -> QParams:
    codes = QParams.spanning(low, high)
    if codes.dtype != ir.INT8:
        raise b.refusal("its codes are wider than a byte", "Quantize tokens to 8 bits")
    return codes


def quantize_per_token(
    b: LayerBuilder, x: Value, scales: Value, zeros: Value, low: int, high: int
) -> Value:
    codes = _codes(b, low, high)
    inverses = b.map(lambda scale: ir.literal(1, ir.FLOAT32) / scale, scales.floats())

    def body(real: ir.Expr, inverse: ir.Expr, zero: ir.Expr) -> ir.Expr:
        code = small_integer(real * inverse + zero, low, high)
        return (code + codes.zero_point).cast(codes.dtype)

    return Quantized(b, b.map(body, x.floats(), inverses, zeros.floats()), codes)


def dequantize_per_token(
    b: LayerBuilder, x: Value, scales: Value, zeros: Value, low: int, high: int
) -> Value:
    codes = _codes(b, low, high)

    def body(code: ir.Expr, zero: ir.Expr) -> ir.Expr:
        return (codes.steps(code) - small_integer(zero, low, high)).cast(ir.INT16)

    return PerToken(b, b.map(body, x.quantize(codes), zeros.floats()), scales.floats())
