"""The input rows under a strip of outputs, with their padding, so that kernels meet no border."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.helium.routine import CYCLES_PER_BYTE, VECTOR, WORD
from quantport.codegen.syntax import render
from quantport.codegen.windows import Geometry

_RAM_PER_DOUBLING = 32768  # bytes that would be worth twice the time: 1% buys 328
_CYCLES_TO_START, _CYCLES_PER_LINE, _CYCLES_PER_VECTOR = 60, 20, 2
_ROUTINE_BYTES = 800
_LONGEST_STRIP = 256


@dataclass(frozen=True)
class Band:
    """A line for each row of the kernel, long enough for `pixels` neighbouring outputs.

    Unless `copied` to the scratch, the lines are the input's own rows. Where dilation leaves
    the taps of a row nothing in common, each has a line of its own. Distances are in bytes.
    """

    geometry: Geometry
    padding: int  # the value that it holds
    copied: bool
    pixels: int = 1

    @classmethod
    def of(cls, window: ir.Window, node: ir.Node, padding: int, *, slack: bool = False) -> "Band":
        """With `slack`, a kernel may read up to a vector past any element."""
        g = Geometry.of(window, node)
        return cls(g, padding, slack or g.y.padded or g.x.padded)

    def in_strips(self, per_pixel: float, per_strip: float = 0, ram_per_pixel: int = 0) -> "Band":
        """With the strip that best trades RAM for time, given the kernel's cycles and scratch."""
        g = self.geometry

        def cost(band: Band) -> float:
            strips, rest = -(-g.x.outputs // band.pixels), g.x.outputs % band.pixels
            odd = (g.x.outputs // band.pixels) * (band.pixels % 2) + rest % 2
            row = strips * (band.cycles + per_strip) + (g.x.outputs + odd / 4) * per_pixel
            time = row * g.batch * g.y.outputs + bool(rest) * _ROUTINE_BYTES * CYCLES_PER_BYTE
            return time * band.penalty(ram_per_pixel)

        lengths = range(1, min(g.x.outputs, _LONGEST_STRIP) + 1)
        return min((replace(self, pixels=pixels) for pixels in lengths), key=cost)

    def penalty(self, ram_per_pixel: int) -> float:
        """The factor on a kernel's time that its RAM is worth."""
        # Without a copy, the output has to keep a strip away from the input.
        distance = min(self.pitch, self.geometry.output.nbytes // self.geometry.pixels)
        ram = (self.nbytes or self.pixels * distance) + self.pixels * ram_per_pixel
        return 1 + ram / _RAM_PER_DOUBLING

    @property
    def pixel(self) -> int:
        return self.geometry.channels * self.geometry.input.dtype.itemsize

    @property
    def pitch(self) -> int:
        """From the window of one output to that of the next."""
        return self.pixel * self.geometry.x.stride

    @property
    def lines_per_row(self) -> int:
        x = self.geometry.x
        return x.kernel if self.copied and x.dilation > (self.pixels - 1) * x.stride + 1 else 1

    def columns(self, pixels: int) -> int:
        """Of a line."""
        x = self.geometry.x
        return x.extent(pixels) if self.lines_per_row == 1 else (pixels - 1) * x.stride + 1

    @property
    def line(self) -> int:
        return -(-self.columns(self.pixels) * self.pixel // WORD) * WORD

    @property
    def steps(self) -> tuple[int, int]:
        """From one tap to the next, down and across."""
        y, x = self.geometry.y, self.geometry.x
        down = self.line * self.lines_per_row if self.copied else y.dilation * x.size * self.pixel
        return down, self.line if self.lines_per_row > 1 else x.dilation * self.pixel

    @property
    def taps(self) -> list[int]:
        """Where each lies, in row-major order."""
        (down, across), g = self.steps, self.geometry
        return [ky * down + kx * across for ky, kx in np.ndindex(g.y.kernel, g.x.kernel)]

    @property
    def nbytes(self) -> int:
        return (
            self.geometry.y.kernel * self.lines_per_row * self.line + VECTOR if self.copied else 0
        )

    @property
    def cycles(self) -> float:
        """To start a strip."""
        lines = self.geometry.y.kernel * self.lines_per_row * self.copied
        return (
            _CYCLES_TO_START + lines * _CYCLES_PER_LINE + self.nbytes / VECTOR * _CYCLES_PER_VECTOR
        )

    @property
    def strips(self) -> float:
        return self.geometry.pixels / self.pixels

    def code(
        self,
        name: str,
        compute: Callable[[int], str],
        constants: Mapping[str, np.ndarray],
        extra_scratch: int = 0,
    ) -> Code:
        """A whole kernel. `compute` gives the statements for a strip of so many pixels, which see
        the bytes `band` and the output `to`. Extra scratch follows the band.
        """
        g = self.geometry
        rest = g.x.outputs % self.pixels
        pattern = np.full(2, self.padding, g.input.dtype).view(np.uint16)[0]
        values = {"whole": compute(self.pixels), "rest": rest and compute(rest), "pattern": pattern}
        body = render("helium/band.c.j2", b=self, g=g, **values)
        overlaps = g.overlaps(self.pixels, buffered=self.copied)
        return Code(name, body, constants, self.nbytes + extra_scratch, overlaps)
