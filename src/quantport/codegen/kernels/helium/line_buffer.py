"""The input rows under a strip of outputs, with their padding, so that kernels meet no border."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantport.codegen.asm.helium import VECTOR, WORD
from quantport.codegen.cost import Cost, Prices
from quantport.codegen.kernel import Candidate, Part, Problem
from quantport.codegen.windows import Geometry

_CYCLES_TO_START, _CYCLES_PER_LINE, _CYCLES_PER_VECTOR = 60, 20, 2
_ROUTINE_BYTES = 800
_LONGEST_STRIP = 256

# Statements for so many pixels. They see the lines as the bytes `band`, and the output `to`.
Strip = Callable[[Part, int], str]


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
    def of(cls, g: Geometry, padding: int, *, slack: bool = False) -> "LineBuffer":
        """With `slack`, a kernel may read up to a vector past any element."""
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

    @property
    def lines(self) -> int:
        return self.geometry.y.kernel * self.lines_per_row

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
        return self.lines * self.line + VECTOR if self.copied else 0

    @property
    def cycles(self) -> float:
        """The cycles to start a strip."""
        copying = self.lines * _CYCLES_PER_LINE + self.nbytes / VECTOR * _CYCLES_PER_VECTOR
        return _CYCLES_TO_START + copying * self.copied

    @property
    def strips(self) -> float:
        return self.geometry.pixels / self.pixels

    def offer(
        self, problem: Problem, name: str, operation: str, cost: Cost, strip: Strip, **rest: Any
    ) -> Candidate:
        """A candidate that fills the lines, and runs the statements of `strip` on them."""
        pattern = np.full(2, self.padding, problem.input.dtype).view(np.uint16)[0]

        def write(part: Part) -> str:
            last = part.geometry.x.outputs % self.pixels
            values = {"whole": strip(part, self.pixels), "rest": last and strip(part, last)}
            return part.render("helium/line_buffer.c.j2", b=self, pattern=pattern, **values)

        overlaps = self.geometry.overlaps(self.pixels, buffered=self.copied)
        rest |= {"scratch": self.nbytes + rest.get("scratch", 0), "overlaps": overlaps}
        cost += Cost(self.cycles * self.strips)
        return Candidate(problem, f"helium.{name}", operation, cost, write, **rest)
