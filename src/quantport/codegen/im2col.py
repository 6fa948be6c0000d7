"""im2col: copies a convolution's windows to rows, or patches, so that a GEMM can do the rest."""

from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.codegen.cost import Cost
from quantport.codegen.kernel import Terms
from quantport.codegen.loops import View, assign, nest
from quantport.codegen.memory import Overlap
from quantport.codegen.rows import Rows
from quantport.codegen.syntax import render
from quantport.codegen.windows import Geometry

# A strip grows only while its scratch is within this share of the larger tensor.
_SHARE, _LEAST_ROOM, _MOST_ROOM = 1 / 8, 512, 2048
_OVERHEAD = 0.01  # the share of a strip's time that starting it may take
_CYCLES_TO_START, _CYCLES_PER_LINE, _CYCLES_PER_COPY, _CYCLES_PER_ELEMENT = 100, 25, 4, 2
_CODE_BYTES = 400


@dataclass(frozen=True)
class Im2col:
    """The patches of a strip: up to `pixels` neighbouring outputs of one row, for one group.

    A patch is `depth` adjacent elements, and the next starts `pitch` elements later. It is a
    column for each `kx`, which holds the group's channels for each `ky`. If `overlapping`,
    neighbouring patches share the columns that they have in common, which are then copied once.
    Padding is stored as the zero point. Alignment leaves gaps, whose weights are zero.
    """

    op: ir.Conv
    geometry: Geometry
    dtype: np.dtype
    alignment: int  # of `pitch` and `depth`, in elements
    overlapping: bool
    pixels: int = 1

    @classmethod
    def of(
        cls, op: ir.Conv, node: ir.Node, terms: Terms, dtype: np.dtype, alignment: int = 1
    ) -> "Im2col":
        """In the layout that costs least to gather and multiply."""
        geometry = Geometry.of(node)
        layouts, x = [cls(op, geometry, dtype, alignment, False)], geometry.x
        if x.dilation == 1 and x.stride < x.kernel:
            layouts.append(replace(layouts[0], overlapping=True))
        if terms.shared:  # gaps between columns would tie the weights to a stride
            layouts = [layout for layout in layouts if layout.column == layouts[0].column]
        return min(layouts, key=lambda layout: layout._cycles_per_pixel)

    def strips(self, tile: int, extra: int = 0) -> list["Im2col"]:
        """With the shortest strip of whole tiles that hides the cost of starting it, and with one.

        `extra` is any further scratch that the kernel needs for each pixel of a strip.
        """
        x, start = self.geometry.x, self._cycles_to_start
        larger = max(self.geometry.input.nbytes, self.geometry.output.nbytes)
        pixels, room = tile, min(max(_SHARE * larger, _LEAST_ROOM), _MOST_ROOM)
        while pixels < x.outputs and start > _OVERHEAD * pixels * self._cycles_per_pixel:
            if replace(self, pixels=pixels + tile).nbytes + extra * (pixels + tile) > room:
                break
            pixels += tile
        lengths = dict.fromkeys(min(length, x.outputs) for length in (pixels, tile))
        return [replace(self, pixels=length) for length in lengths]

    @property
    def channels(self) -> int:
        """The input channels of a group."""
        return self.op.weight.shape[3]

    @property
    def outputs(self) -> int:
        """The output channels of a group."""
        return len(self.op.weight) // self.op.groups

    @property
    def taps(self) -> int:
        """How many passes over each input row a strip takes."""
        return 1 if self.overlapping else self.geometry.x.kernel

    @property
    def column(self) -> int:
        size = self.geometry.y.kernel * self.channels
        while self.overlapping and size * self.geometry.x.stride % self.alignment:
            size += 1
        return size

    @property
    def depth(self) -> int:
        used = (self.geometry.x.kernel - 1) * self.column + self.geometry.y.kernel * self.channels
        return used + -used % self.alignment

    @property
    def pitch(self) -> int:
        return self.column * self.geometry.x.stride if self.overlapping else self.depth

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

    @property
    def overlaps(self) -> list[Overlap]:
        return self.geometry.overlaps(self.pixels, buffered=self.op.groups == 1)

    @property
    def cost(self) -> Cost:
        """The cost of the copying alone."""
        g = self.geometry
        strips = g.batch * g.y.outputs * -(-g.x.outputs // self.pixels)
        cycles = strips * self._cycles_to_start + g.pixels * self._cycles_to_copy
        return Cost(cycles * self.op.groups, _CODE_BYTES)

    def loops(self, rows: Rows, multiply: str, gather: str | None = None) -> str:
        """The body of a kernel. The statements `multiply` see `count` patches at `patches`, the
        index `group`, and `to`: the first pixel's first output channel, of all groups. `gather`
        copies a group's channels from `from` to `into`.
        """
        if gather is None:
            views = [View("from", (1,)), View("into", (1,))]
            gather = nest((self.channels,), views, assign, index="c", unroll=True)
        g = self.geometry.crop(rows)
        return render("im2col.c.j2", p=self, g=g, multiply=multiply, gather=gather)

    @property
    def _cycles_to_start(self) -> int:
        lines, extra = self.geometry.y.kernel * self.taps, max(self.depth - self.pitch, 0)
        return _CYCLES_TO_START + _CYCLES_PER_LINE * lines + _CYCLES_PER_ELEMENT * extra

    @property
    def _cycles_to_copy(self) -> int:
        x = self.geometry.x
        copies = self.geometry.y.kernel * (x.stride if self.overlapping else x.kernel)
        return copies * (_CYCLES_PER_COPY + _CYCLES_PER_ELEMENT * self.channels)

    @property
    def _cycles_per_pixel(self) -> int:
        return self._cycles_to_copy + self.depth * self.outputs
