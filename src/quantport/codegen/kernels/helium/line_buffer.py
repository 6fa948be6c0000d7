"""The input rows under a strip of outputs, with their padding, so that kernels meet no border."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.codegen.asm.helium import VECTOR, WORD
from quantport.codegen.cost import Cost, Prices
from quantport.codegen.memory import Overlap
from quantport.codegen.rows import Rows
from quantport.codegen.syntax import render
from quantport.codegen.windows import Geometry

_CYCLES_TO_START, _CYCLES_PER_LINE, _CYCLES_PER_VECTOR = 60, 20, 2
_ROUTINE_BYTES = 800
_LONGEST_STRIP = 256


@dataclass(frozen=True)
class LineBuffer:
    """A line for each row of the kernel, long enough for `pixels` neighbouring outputs.

    Unless `copied` to the scratch, the lines are the input's own rows. Where dilation leaves
    the taps of a row nothing in common, each has a line of its own. Distances are in bytes.
    """

    geometry: Geometry
    padding: int  # the value that stands for padding
    copied: bool
    pixels: int = 1

    @classmethod
    def of(cls, node: ir.Node, padding: int, *, slack: bool = False) -> "LineBuffer":
        """With `slack`, a kernel may read up to a vector past any element."""
        g = Geometry.of(node)
        return cls(g, padding, slack or g.y.padded or g.x.padded)

    def in_strips(
        self, prices: Prices, per_pixel: float, per_strip: float = 0, ram_per_pixel: int = 0
    ) -> "LineBuffer":
        """With the strip that best trades RAM for time, given the kernel's cycles and scratch."""
        g = self.geometry
        # Without a copy, the output has to keep a strip away from the input.
        distance = min(self.pitch, g.output.nbytes // g.pixels)

        def cost(pixels: int) -> Cost:
            lines, (whole, rest) = replace(self, pixels=pixels), divmod(g.x.outputs, pixels)
            odd = whole * (pixels % 2) + rest % 2
            starting = (whole + bool(rest)) * (lines.cycles + per_strip)
            cycles = (starting + (g.x.outputs + odd / 4) * per_pixel) * g.batch * g.y.outputs
            ram = (lines.nbytes or pixels * distance) + pixels * ram_per_pixel
            return Cost(cycles, bool(rest) * _ROUTINE_BYTES, ram)

        lengths = range(1, min(g.x.outputs, _LONGEST_STRIP) + 1)
        return replace(self, pixels=prices.cheapest(lengths, cost))

    @property
    def pixel(self) -> int:
        return self.geometry.channels * self.geometry.input.dtype.itemsize

    @property
    def pitch(self) -> int:
        """The distance from the window of one output to that of the next."""
        return self.pixel * self.geometry.x.stride

    @property
    def lines_per_row(self) -> int:
        x = self.geometry.x
        return x.kernel if self.copied and x.dilation > (self.pixels - 1) * x.stride + 1 else 1

    def columns(self, pixels: int) -> int:
        """The pixels in a line."""
        x = self.geometry.x
        return x.extent(pixels) if self.lines_per_row == 1 else (pixels - 1) * x.stride + 1

    @property
    def line(self) -> int:
        return -(-self.columns(self.pixels) * self.pixel // WORD) * WORD

    @property
    def steps(self) -> tuple[int, int]:
        """The distances from one tap to the next, down and across."""
        y, x = self.geometry.y, self.geometry.x
        down = self.line * self.lines_per_row if self.copied else y.dilation * x.size * self.pixel
        return down, self.line if self.lines_per_row > 1 else x.dilation * self.pixel

    @property
    def taps(self) -> list[int]:
        """Where each tap lies, in row-major order."""
        (down, across), g = self.steps, self.geometry
        return [ky * down + kx * across for ky, kx in np.ndindex(g.y.kernel, g.x.kernel)]

    @property
    def nbytes(self) -> int:
        return (
            self.geometry.y.kernel * self.lines_per_row * self.line + VECTOR if self.copied else 0
        )

    @property
    def cycles(self) -> float:
        """The cycles to start a strip."""
        lines = self.geometry.y.kernel * self.lines_per_row * self.copied
        return (
            _CYCLES_TO_START + lines * _CYCLES_PER_LINE + self.nbytes / VECTOR * _CYCLES_PER_VECTOR
        )

    @property
    def strips(self) -> float:
        return self.geometry.pixels / self.pixels

    @property
    def cost(self) -> Cost:
        """The cost of filling the lines."""
        return Cost(self.cycles * self.strips)

    @property
    def overlaps(self) -> list[Overlap]:
        return self.geometry.overlaps(self.pixels, buffered=self.copied)

    def loops(self, rows: Rows, strip: Callable[[int], str]) -> str:
        """The body of a kernel. `strip` gives the statements for so many pixels, which see the
        lines as the bytes `band`, and the output `to`. Any other scratch follows the lines.
        """
        g = self.geometry.crop(rows)
        rest = g.x.outputs % self.pixels
        pattern = np.full(2, self.padding, g.input.dtype).view(np.uint16)[0]
        values = {"whole": strip(self.pixels), "rest": rest and strip(rest), "pattern": pattern}
        return render("helium/line_buffer.c.j2", b=self, g=g, **values)
