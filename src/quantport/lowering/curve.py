"""Any chain of pointwise operators on one quantized tensor, as one table.

PyTorch itself evaluates the chain on every code, so no function needs a rule of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import Builder
from quantport.lowering.grid import Grid
from quantport.lowering.tables import int16_table
from quantport.lowering.values import Constant, Quantized, Value, clamp_float, small_integers

aten = torch.ops.aten
# Pointwise, although PyTorch does not tag them so.
UNTAGGED = (
    aten._to_copy,
    aten.floor_divide,
    aten.hardswish,
    aten.log_sigmoid,
    aten.prelu,
    aten.where,
)
MASKING = -1e4  # an attention score this low stands for minus infinity
ENDLESS = 1e35  # the scale of a mask that adds minus infinity itself; others stay under 1e30
FLOAT32_NOISE = 2**-21  # of a few operations, relative to the largest value


class Line(NamedTuple):
    """`clamp(real * slope + offset, low, high)`."""

    slope: float
    offset: float
    low: float
    high: float


@dataclass(eq=False)
class Curve(Value):
    b: Builder
    source: Quantized
    values: torch.Tensor  # for each code of the source's type, from the lowest

    def __post_init__(self) -> None:
        self.shape = self.source.shape

    @cached_property
    def line(self) -> Line | None:
        """The curve as a clamped line, if it is one: that needs no table."""
        x, y = _reals(self.source.grid).astype(np.float64), self.values.double().numpy()
        low, high = y.min(), y.max()
        inside = np.flatnonzero((low < y) & (y < high))
        if len(inside) < 2 or not np.isfinite(y).all():
            return None
        first, last = inside[[0, -1]]
        slope = (y[last] - y[first]) / (x[last] - x[first])
        offset = y[first] - slope * x[first]
        noise = FLOAT32_NOISE * np.abs(y).max()
        # Snapping to an exact identity lets a plain clamp keep its codes.
        slope = 1.0 if abs(slope - 1) < FLOAT32_NOISE else slope
        offset = 0.0 if abs(offset) < noise else offset
        straight = x * slope + offset
        if np.abs(np.clip(straight, low, high) - y).max() > 2 * noise:
            return None
        low = low if straight.min() < low - 2 * noise else -np.inf
        high = high if straight.max() > high + 2 * noise else np.inf
        return Line(float(slope), float(offset), float(low), float(high))

    def unclamped(self) -> Affine | None:
        line = self.line
        if line is None or np.isfinite([line.low, line.high]).any():
            return None
        return self._affine(line)

    def exact(self) -> Quantized | None:
        levels = self.values.double().unique().tolist()
        if len(levels) == 2 and levels[0] <= MASKING and levels[1] == 0:  # an additive mask
            grid = Grid.spanning(-1, 0, ENDLESS if np.isinf(levels[0]) else min(-levels[0], 1e30))
            return Quantized(self.b, self.quantize(grid), grid)
        if not self.line or self.line.slope <= 0 or self.line.offset:
            return None
        grid = replace(self.source.grid, scale=self.source.grid.scale * self.line.slope)
        bounds = [bound / grid.scale for bound in self.line[2:] if np.isfinite(bound)]
        if not np.allclose(bounds, np.rint(bounds), rtol=FLOAT32_NOISE, atol=0):
            return None
        grid = grid.clamped(self.line.low, self.line.high)
        return Quantized(self.b, self.quantize(grid), grid)

    def quantize(self, grid: Grid) -> ir.Tensor:
        if line := self.line:
            grid = grid.clamped(line.low, line.high)
            if line.slope <= 0 or line.offset:
                return self._affine(line).quantize(grid)
            scaled = replace(self.source.grid, scale=self.source.grid.scale * line.slope)
            return Quantized(self.b, self.source.tensor, scaled).quantize(grid)
        if self.source.grid.dtype == ir.INT8:
            table = grid.encode(self.values.float().numpy())
            return self.b.map(lambda x: x.lookup(table), self.source.tensor)
        return self.b.map(int16_table(self.values.double().numpy(), grid), self.source.tensor)

    def floats(self) -> ir.Tensor:
        source = self.source
        if line := self.line:
            slope, offset, low, high = line

            def body(x: ir.Expr) -> ir.Expr:
                real = replace(source.grid, scale=source.grid.scale * slope).to_float(x)
                return clamp_float(real + offset if offset else real, low, high)

            return self.b.map(body, source.tensor)
        values = self.values.float().numpy()
        if source.grid.dtype == ir.INT8:
            return self.b.map(lambda x: x.lookup(values), source.tensor)
        return self.rounded().floats()

    def rounded(self) -> Quantized:
        """In 16 bits, for a reader that gives it no grid."""
        values = self.values.float().numpy()
        largest = float(np.abs(values[np.isfinite(values)]).max()) or 1.0
        grid = Grid.spanning(-32767, 32767, largest / 32767)
        return Quantized(self.b, self.quantize(grid), grid)

    def _affine(self, line: Line) -> Affine:
        return Affine(self.b, [Term(self.source, np.array(line.slope))], np.array(line.offset))


def is_pointwise(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return False
    return torch.Tag.pointwise in tags or getattr(target, "overloadpacket", None) in UNTAGGED


def trace_curve(b: Builder, values: dict[torch.fx.Node, Any]) -> Curve | None:
    """The call as a curve, if it is pointwise in one quantized tensor and some scalars."""
    if not is_pointwise(b.node.target):
        return None
    sources: list[Quantized] = []
    points: dict[torch.fx.Node, torch.Tensor] = {}
    for node in b.node.all_input_nodes:
        value = values[node]
        if isinstance(value, Constant) and value.data.unique().numel() == 1:
            points[node] = value.data.flatten()[0]
        elif isinstance(value, Curve):
            sources.append(value.source)
            points[node] = value.values
        elif not isinstance(value, Constant) and (codes := small_integers(value)):
            sources.append(codes)
            points[node] = torch.from_numpy(_reals(codes.grid)).to(node.meta["val"].dtype)
        else:
            return None
    if not _one_tensor(sources) or sources[0].shape != b.shape:
        return None
    args, kwargs = torch.fx.map_arg((b.node.args, b.node.kwargs), points.__getitem__)
    kwargs = {name: x for name, x in kwargs.items() if name != "memory_format"}
    return Curve(b, sources[0], b.node.target(*args, **kwargs))  # type: ignore[operator]


def _one_tensor(sources: Sequence[Quantized]) -> bool:
    return len({(source.tensor, source.grid) for source in sources}) == 1


def _reals(grid: Grid) -> np.ndarray:
    low, high = ir.limits(grid.dtype)
    return grid.decode(np.arange(low, high + 1))
