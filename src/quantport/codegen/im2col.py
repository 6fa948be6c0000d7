"""im2col: copies a convolution's windows to rows, or patches, so that a GEMM can do the rest."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantport import ir
from quantport.codegen.cost import Cost
from quantport.codegen.kernel import Candidate, Offers, Part, Problem
from quantport.codegen.loops import View, assign, nest
from quantport.codegen.windows import Geometry

# A strip grows only while its scratch is within this share of the larger tensor.
_SHARE, _LEAST_ROOM, _MOST_ROOM = 1 / 8, 512, 2048
_OVERHEAD = 0.01  # the share of a strip's time that starting it may take
_CYCLES_TO_START, _CYCLES_PER_LINE, _CYCLES_PER_COPY, _CYCLES_PER_ELEMENT = 100, 25, 4, 2
_CODE_BYTES = 400


@dataclass(frozen=True)
class Im2col:
    """The patches of a strip: neighbouring outputs of one row, for one group.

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

    @classmethod
    def of(cls, op: ir.Conv, problem: Problem, dtype: np.dtype, alignment: int = 1) -> "Im2col":
        """In the layout that costs least to gather and multiply."""
        layouts, x = [cls(op, problem.geometry, dtype, alignment, False)], problem.geometry.x
        if x.dilation == 1 and x.stride < x.kernel:
            layouts.append(replace(layouts[0], overlapping=True))
        if problem.shared:  # gaps between columns would tie the weights to a stride
            layouts = [layout for layout in layouts if layout.column == layouts[0].column]
        return min(layouts, key=lambda layout: layout._cycles_per_pixel)

    def around(self, gemm: Candidate, gather: str = "", tile: int = 1, extra: int = 0) -> Offers:
        """Candidates that feed a GEMM with long strips, and with strips of one tile.

        The GEMM's statements see `count` patches at `patches`, the index `group`, and `to`: the
        first pixel's first output channel, of all groups. It has `extra` bytes of scratch for each
        pixel, after the patches. `gather` copies a group's channels from `from` to `into`.
        """
        g, start = self.geometry, self._cycles_to_start
        views = [View("from", (1,)), View("into", (1,))]
        gather = gather or nest((self.channels,), views, assign, index="c", unroll=True)
        # The long strip is the shortest that hides the cost of starting it.
        room = min(max(_SHARE * max(g.input.nbytes, g.output.nbytes), _LEAST_ROOM), _MOST_ROOM)
        long = tile
        while long < g.x.outputs and start > _OVERHEAD * long * self._cycles_per_pixel:
            if self.nbytes(long + tile) + extra * (long + tile) > room:
                break
            long += tile

        def write(pixels: int, part: Part) -> str:
            part.scratch_used = self.nbytes(pixels)
            values = {"p": self, "pixels": pixels, "multiply": gemm.write(part), "gather": gather}
            return part.render("im2col.c.j2", **values)

        for pixels in dict.fromkeys(min(length, g.x.outputs) for length in (long, tile)):
            strips = g.batch * g.y.outputs * -(-g.x.outputs // pixels)
            cycles = (strips * start + g.pixels * self._cycles_to_copy) * self.op.groups
            yield replace(
                gemm,
                code=gemm.code + Cost(cycles, _CODE_BYTES),
                write=partial(write, pixels),
                scratch=self.nbytes(pixels) + extra * pixels,
                overlaps=g.overlaps(pixels, buffered=self.op.groups == 1),
            )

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

    def nbytes(self, pixels: int) -> int:
        return ((pixels - 1) * self.pitch + self.depth) * self.dtype.itemsize

    def matrix(self, channel_order: np.ndarray | None = None) -> np.ndarray:
        """The weights as (outputs, depth), for a gather that leaves channels in this order."""
        weight = self.op.weight if channel_order is None else self.op.weight[..., channel_order]
        columns = weight.swapaxes(1, 2).reshape(len(weight), self.geometry.x.kernel, -1)
        columns = np.pad(columns, ((0, 0), (0, 0), (0, self.column - columns.shape[2])))
        rows = columns.reshape(len(weight), -1)[:, : self.depth]
        return np.pad(rows, ((0, 0), (0, self.depth - rows.shape[1])))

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
