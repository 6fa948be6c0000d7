"""Gathers the input of a convolution into patches, so that a matrix product can do the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.codegen.kernel import Code
from quantport.codegen.loops import View, assign, nest
from quantport.codegen.syntax import render
from quantport.codegen.windows import Geometry

# A strip grows only while its scratch is within this share of the larger tensor.
_SHARE, _LEAST_ROOM, _MOST_ROOM = 1 / 8, 512, 2048
_OVERHEAD = 0.01  # the share of a strip's time that starting it may take
_CYCLES_TO_START, _CYCLES_PER_LINE, _CYCLES_PER_COPY, _CYCLES_PER_ELEMENT = 100, 25, 4, 2


@dataclass(frozen=True)
class Patches:
    """The patches of a strip: up to `pixels` neighbouring outputs of one row, for one group.

    A patch is `depth` adjacent elements, and the next starts `pitch` elements later. It is a
    column for each `kx`, which holds the group's channels for each `ky`. If `shared`, neighbouring
    patches overlap in the columns that they have in common, which are then gathered only once.
    Padding is stored as the zero point. Alignment leaves gaps, whose weights are zero.
    """

    op: ir.Conv
    geometry: Geometry
    dtype: np.dtype
    alignment: int  # of `pitch` and `depth`, in elements
    shared: bool
    pixels: int = 1

    @classmethod
    def of(cls, op: ir.Conv, node: ir.Node, dtype: np.dtype, alignment: int = 1) -> "Patches":
        """In the layout that costs least to gather and multiply."""
        geometry = Geometry.of(op.window, node)
        x = geometry.x
        options = [False, True] if x.dilation == 1 and x.stride < x.kernel else [False]
        layouts = (cls(op, geometry, dtype, alignment, shared) for shared in options)
        return min(layouts, key=lambda layout: layout._cycles_per_pixel)

    def in_strips_of(self, tile: int, extra: int = 0) -> "Patches":
        """With the shortest strip of whole tiles that hides the cost of starting it.

        `extra` is any further scratch that the kernel needs for each pixel of a strip.
        """
        x = self.geometry.x
        start = _CYCLES_TO_START + _CYCLES_PER_LINE * self.geometry.y.kernel * self.taps
        start += _CYCLES_PER_ELEMENT * max(self.depth - self.pitch, 0)
        larger = max(self.geometry.input.nbytes, self.geometry.output.nbytes)
        pixels, room = tile, min(max(_SHARE * larger, _LEAST_ROOM), _MOST_ROOM)
        while pixels < x.outputs and start > _OVERHEAD * pixels * self._cycles_per_pixel:
            if replace(self, pixels=pixels + tile).nbytes + extra * (pixels + tile) > room:
                break
            pixels += tile
        return replace(self, pixels=min(pixels, x.outputs))

    @property
    def channels(self) -> int:
        """Of a group."""
        return self.op.weight.shape[3]

    @property
    def outputs(self) -> int:
        """The output channels of a group."""
        return len(self.op.weight) // self.op.groups

    @property
    def taps(self) -> int:
        """How many passes along an input row gather it."""
        return 1 if self.shared else self.geometry.x.kernel

    @property
    def column(self) -> int:
        size = self.geometry.y.kernel * self.channels
        while self.shared and size * self.geometry.x.stride % self.alignment:
            size += 1
        return size

    @property
    def depth(self) -> int:
        used = (self.geometry.x.kernel - 1) * self.column + self.geometry.y.kernel * self.channels
        return used + -used % self.alignment

    @property
    def pitch(self) -> int:
        return self.column * self.geometry.x.stride if self.shared else self.depth

    @property
    def nbytes(self) -> int:
        return ((self.pixels - 1) * self.pitch + self.depth) * self.dtype.itemsize

    def matrix(self, channel_order: np.ndarray | None = None) -> np.ndarray:
        """The weights as (outputs, depth), for a gather that leaves channels in this order."""
        weight = self.op.weight if channel_order is None else self.op.weight[..., channel_order]
        columns = weight.swapaxes(1, 2).reshape(len(weight), self.geometry.x.kernel, -1)
        columns = np.pad(columns, ((0, 0), (0, 0), (0, self.column - columns.shape[2])))
        rows = columns.reshape(len(weight), -1)[:, : self.depth]
        return np.pad(rows, ((0, 0), (0, self.depth - rows.shape[1])))

    def code(
        self,
        name: str,
        multiply: str,
        constants: Mapping[str, np.ndarray],
        gather: str | None = None,
    ) -> Code:
        """A whole kernel. The statements `multiply` see `count` patches at `patches`, the index
        `group`, and `to`: the first pixel's first output channel, of all groups. `gather` copies
        a group's channels from `from` to `into`.
        """
        if gather is None:
            views = [View("from", (1,)), View("into", (1,))]
            gather = nest((self.channels,), views, assign, index="c", unroll=True)
        body = render("patches.c.j2", p=self, g=self.geometry, multiply=multiply, gather=gather)
        overlaps = self.geometry.overlaps(self.pixels, buffered=self.op.groups == 1)
        return Code(name, body, constants, self.nbytes, overlaps)

    @property
    def _cycles_per_pixel(self) -> int:
        x = self.geometry.x
        copies = self.geometry.y.kernel * (x.stride if self.shared else x.kernel)
        gathering = copies * (_CYCLES_PER_COPY + _CYCLES_PER_ELEMENT * self.channels)
        return gathering + self.depth * self.outputs
