"""Depthwise convolution.

The channels that fill a word are staged in the scratch, a band of rows at a time, unsigned and
with their padding. Every tap is then a short offset from one register, and no tile meets an edge.
A routine runs through tiles of one channel, and uses each input for every tap that meets it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.thumb1.finish import OUTPUT, TABLE, Finish, words
from quantport.codegen.kernels.thumb1.routine import HIGH, Pointer, Routine
from quantport.codegen.loops import WORD
from quantport.codegen.memory import Overlap
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.windows import Geometry

_BYTES = (0, 3, 1, 2)  # each tap's place in a word; the outer two take one instruction to unpack
_ROOMY = 1024  # bytes of staged rows, past which a taller band is not worth its RAM
_UNROLLED_TAPS = 9


def depthwise(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    g, epilogue = Geometry.of(op.window, node), Epilogue.of_conv(op, node)
    if not 1 < op.groups == g.channels or epilogue.accumulator != ir.INT32:
        return None
    y, x, finish = g.y, g.x, Finish.of(op, node)
    line = WORD * x.extent(x.outputs)
    bands = -(-y.outputs // max((_ROOMY // line - y.span) // y.stride + 1, 1))
    band = -(-y.outputs // bands)
    options = (_Walk(g, finish, band, n) for n in range(1, min(len(HIGH), x.outputs) + 1))
    walk = min(options, key=_Walk.cost)

    taps = np.pad(op.weight[..., 0], ((0, 0), (0, 0), (0, -x.kernel % WORD)))
    taps = taps.reshape(len(taps), -1, WORD)[..., np.argsort(_BYTES)]
    least = ir.limits(g.input.dtype)[0]
    biases = folded_bias(op) + least * op.weight.sum(axis=(1, 2, 3), dtype=np.int64)
    packed = np.ascontiguousarray(taps).view("<u4")[..., 0]
    table = finish.table(biases, packed) if finish else words(biases, packed)
    body = render(
        "thumb1/depthwise.c.j2",
        op=op,
        g=g,
        walk=walk,
        least=least,
        epilogue=epilogue,
        words=table.shape[1],
        routine=walk.routine().define(unit, "tiles"),
    )
    # Without a `Finish`, a walk's sums wait in the scratch for the epilogue in C.
    scratch = line * y.extent(band) + (0 if finish else WORD * band * walk.width)
    constants = {"weights": table} | ({} if finish else epilogue.constants)
    overlaps = [Overlap()] if _works_in_place(g, band) else []
    return Code("depthwise", body, constants, scratch, overlaps)


def _works_in_place(g: Geometry, band: int) -> bool:
    """Channels keep to their own bytes, so each band need only stay behind the rows not staged."""
    y, x = g.y, g.x
    done = np.arange(band, y.outputs, band)  # output rows
    staged = (done - 1) * y.stride + max(y.span, y.stride) - y.before
    behind = (done * x.outputs <= staged * x.size) | (staged >= y.size)
    alike = (g.channels, g.input.dtype) == (g.output_channels, g.output.dtype)
    return alike and g.output.size <= g.input.size and bool(behind.all())


@dataclass(frozen=True)
class _Walk:
    """The tiles of one call: down a band or, if that is one row, along it. A row's last tile moves
    left to fit, and computes a few outputs again."""

    g: Geometry
    finish: Finish | None
    band: int  # rows
    tile: int  # pixels

    @property
    def width(self) -> int:
        return self.tile * (self.g.x.outputs // self.tile if self.band == 1 else 1)

    @property
    def advance(self) -> int:
        """The bytes from one tile's output to the next's."""
        if not self.finish:
            return WORD * self.tile
        return self.g.output_channels * (self.tile if self.band == 1 else self.g.x.outputs)

    def cost(self) -> float:
        g = self.g
        tiles = g.batch * g.y.outputs * g.output_channels * -(-g.x.outputs // self.tile)
        return self.routine().cost(tiles / (self.band * self.width // self.tile))

    def routine(self) -> Routine:
        """Takes a staged element, the channel's table, the first output, and `advance` per tile."""
        r, sums, t = Routine(), HIGH[: self.tile], "r6"
        y, x, staged, stream = self.g.y, self.g.x, Pointer("r0"), Pointer(TABLE)
        line, (whole, rest) = WORD * x.extent(x.outputs), divmod(x.kernel, WORD)
        r("ADD", "r3", "r2")
        source, table, output, end = map(r.save, ("r0", TABLE, "r2", "r3"))
        with r.loop(OUTPUT, end, self.band * self.width // self.tile, t):
            r("RESTORE", staged.register, source)
            r("RESTORE", TABLE, table)
            r("LDM", TABLE, t)
            for total in sums:
                r("MOV", total, t)
            unroll = y.kernel if y.kernel * x.kernel <= _UNROLLED_TAPS else 1
            for _ in r.repeat(y.kernel, unroll, stream, WORD * (whole + bool(rest)), t, staged):
                for _ in r.repeat(whole, 1, stream, WORD, t, staged):
                    self._taps(r, WORD, staged, sums)
                if rest:
                    self._taps(r, rest, staged, sums)
                staged.lead += y.dilation * line - WORD * x.kernel * x.dilation
            staged.lead -= y.kernel * y.dilation * line
            staged.lead += WORD * self.tile * x.stride if self.band == 1 else y.stride * line
            r.settle(staged, t)
            r("SAVE", staged.register, source)
            if self.finish:
                self.finish.write(r, sums, output, self.g.output_channels, self.advance)
            else:
                r("RESTORE", OUTPUT, output)
                for total in sums:
                    r("MOV", t, total)
                    r("STM", OUTPUT, t)
                r("SAVE", OUTPUT, output)
        return r

    def _taps(self, r: Routine, count: int, staged: Pointer, sums: Sequence[str]) -> None:
        """Adds the products of the next word of weights, and moves `staged` past its taps."""
        x, weights, value, t = self.g.x, ("r2", "r3", "r4", "r5")[:count], "r6", "r7"
        r("LDM", TABLE, t)
        for weight, byte in zip(weights, _BYTES, strict=False):
            if byte in (1, 2):
                r("LSLS", weight, t, 24 - 8 * byte)
                r("ASRS", weight, weight, 24)
            elif byte:
                r("ASRS", weight, t, 24)
            else:
                r("SXTB", weight, t)
        uses = defaultdict(list)
        for pixel, tap in np.ndindex(len(sums), count):
            uses[pixel * x.stride + tap * x.dilation].append((sums[pixel], weights[tap]))
        load = "LDRB" if self.g.input.dtype == ir.INT8 else "LDRH"
        for column, products in sorted(uses.items()):
            r.access(load, value, staged, WORD * column, t)
            for total, weight in products:
                product = value if (total, weight) == products[-1] else t
                if product == t:
                    r("MOV", t, value)
                r("MULS", product, weight)
                r("ADD", total, product)
        staged.lead += WORD * count * x.dilation
