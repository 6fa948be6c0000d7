"""Dynamic quantization: each token's scale is computed on the chip, in float."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.floats import small_integer
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import Floats, Quantized, Value

decomposed = torch.ops.quantized_decomposed
PARTIAL_SUM_BYTES = 16 * 1024  # wider layers run a band of outputs at a time


@dataclass(eq=False)
class Tokens(Value):
    """`steps * scales`: int16 codes less their zero points, and a float for each row."""

    b: Builder
    steps: ir.Tensor
    scales: ir.Tensor

    def __post_init__(self) -> None:
        self.shape = self.steps.shape

    def quantize(self, grid: Grid) -> ir.Tensor:
        return Floats(self.b, self.floats()).quantize(grid)

    def floats(self) -> ir.Tensor:
        return self.b.map(lambda step, unit: step.cast(ir.FLOAT32) * unit, self.steps, self.scales)

    def linear(
        self, b: Builder, weights: np.ndarray, units: np.ndarray, bias: Value | None
    ) -> Value:
        """An integer sum for each block of weights that shares a scale, added up in float."""
        outputs, blocks, size = weights.shape
        rows = self.steps.size // (blocks * size)
        steps = b.reshape(self.steps, (1, 1, rows, blocks * size))
        width = max(16, PARTIAL_SUM_BYTES // (4 * rows * blocks))
        bands = []
        for start in range(0, outputs, width):
            band, scales = (part[start : start + width].swapaxes(0, 1) for part in (weights, units))
            band = band.reshape(-1, 1, 1, size)
            conv = ir.Conv(band, np.zeros(len(band), np.int64), ir.Window(), blocks)
            sums = b.reshape(b.add(conv, steps), (rows, *scales.shape[:2]))
            scaled = (sums, ir.Tensor.constant(scales[..., 0]))
            bands.append(b.reduce("sum", [1], lambda x, unit: x.cast(ir.FLOAT32) * unit, *scaled))
        operands = Operands()
        total = operands.read(b.reshape(b.concat(bands, 2), b.shape)) * operands.read(self.scales)
        return Floats(b, operands.map(b, total + operands.read(bias.floats()) if bias else total))


def _codes(b: Builder, low: int, high: int) -> Grid:
    codes = Grid.spanning(low, high)
    if codes.dtype != ir.INT8:
        raise b.refusal("its codes are wider than a byte", "Quantize tokens to 8 bits")
    return codes


@rule(decomposed.quantize_per_token.default)
def quantize(
    b: Builder, x: Value, scales: Value, zeros: Value, low: int, high: int, _: Any
) -> Value:
    codes = _codes(b, low, high)
    inverses = b.map(lambda scale: ir.literal(1, ir.FLOAT32) / scale, scales.floats())

    def body(real: ir.Expr, inverse: ir.Expr, zero: ir.Expr) -> ir.Expr:
        return (small_integer(real * inverse + zero, low, high) + codes.zero_point).cast(
            codes.dtype
        )

    return Quantized(b, b.map(body, x.floats(), inverses, zeros.floats()), codes)


@rule(decomposed.dequantize_per_token.default)
def dequantize(
    b: Builder, x: Value, scales: Value, zeros: Value, low: int, high: int, *_: Any
) -> Value:
    codes = _codes(b, low, high)

    def body(code: ir.Expr, zero: ir.Expr) -> ir.Expr:
        return (codes.steps(code) - small_integer(zero, low, high)).cast(ir.INT16)

    return Tokens(b, b.map(body, x.quantize(codes), zeros.floats()), scales.floats())
