"""Depthwise convolution of int8.

Four channels at a time are staged in the scratch, a word for each pixel, unsigned and with their
padding. Every tap is then a short offset from one register, and no tile meets an edge. A routine
runs down a column of tiles for one channel, and uses each input for every tap that meets it.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantport import ir
from quantport.passes.memory import Overlap
from quantport.targets.c.epilogue import folded_bias
from quantport.targets.c.kernel import Code
from quantport.targets.c.syntax import render
from quantport.targets.c.thumb1.finish import OUTPUT, TABLE, Finish
from quantport.targets.c.thumb1.routine import HIGH, Pointer, Routine
from quantport.targets.c.unit import Unit
from quantport.targets.c.windows import Axis, Geometry

_LANES = 4  # channels in a staged word, and taps in a word of weights
_BYTES = (0, 3, 1, 2)  # the place of each tap; the outer two take one instruction to unpack
_ROOMY = 1024  # bytes of staged rows, past which a taller band is not worth its RAM
_UNROLLED_TAPS = 9


def depthwise(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    g, finish = Geometry.of(op.window, node), Finish.of(op, node)
    if not finish or not 1 < op.groups == g.channels:
        return None
    y, x = g.y, g.x
    line = _LANES * x.extent(x.outputs)
    tallest = max((_ROOMY // line - y.span) // y.stride + 1, 1)
    bands = -(-y.outputs // tallest)
    band = -(-y.outputs // bands)

    # The last tile of a row moves left to fit, and computes a few outputs again.
    routines = {n: _column(finish, g, n, band) for n in range(1, min(len(HIGH), x.outputs) + 1)}
    calls = g.batch * bands * g.output_channels
    tile = min(routines, key=lambda n: routines[n].cost(calls * -(-x.outputs // n)))

    taps = np.pad(op.weight[..., 0], ((0, 0), (0, 0), (0, -x.kernel % _LANES)))
    taps = taps.reshape(len(taps), -1, _LANES)[..., np.argsort(_BYTES)]
    biases = folded_bias(op) - 128 * op.weight.sum(axis=(1, 2, 3), dtype=np.int64)
    table = finish.table(biases, np.ascontiguousarray(taps).view("<u4")[..., 0])
    body = render(
        "thumb1/depthwise.c.j2",
        op=op,
        g=g,
        band=band,
        tile=tile,
        words=table.shape[1],
        column=routines[tile].define(unit, "column"),
    )
    overlaps = [Overlap()] if _works_in_place(g, band) else []
    return Code("depthwise", body, {"weights": table}, line * y.extent(band), overlaps)


def _works_in_place(g: Geometry, band: int) -> bool:
    """Channels keep to their own bytes, so each band need only stay behind the rows not staged."""
    y, x = g.y, g.x
    done = np.arange(band, y.outputs, band)  # output rows
    staged = (done - 1) * y.stride + max(y.span, y.stride) - y.before
    behind = (done * x.outputs <= staged * x.size) | (staged >= y.size)
    return g.channels == g.output_channels and g.output.size <= g.input.size and bool(behind.all())


def _column(finish: Finish, g: Geometry, pixels: int, rows: int) -> Routine:
    """Takes a staged byte, the channel's table, the first output, and the bytes of its rows."""
    r, sums, t = Routine(), HIGH[:pixels], "r7"
    y, x, staged, stream = g.y, g.x, Pointer("r0"), Pointer(TABLE)
    line, words = _LANES * x.extent(x.outputs), -(-x.kernel // _LANES)
    r("ADD", "r3", "r2")
    source, table, output, end = map(r.save, ("r0", TABLE, "r2", "r3"))
    with r.loop(OUTPUT, end, rows, "r0"):
        r("RESTORE", staged.register, source)
        r("RESTORE", TABLE, table)
        r("LDM", TABLE, t)
        for total in sums:
            r("MOV", total, t)
        unroll = y.kernel if y.kernel * x.kernel <= _UNROLLED_TAPS else 1
        for _ in r.repeat(y.kernel, unroll, stream, 4 * words, t, staged):
            for _ in r.repeat(x.kernel // _LANES, 1, stream, 4, t, staged):
                _taps(r, x, _LANES, staged, sums)
            if x.kernel % _LANES:
                _taps(r, x, x.kernel % _LANES, staged, sums)
            staged.lead += y.dilation * line - x.kernel * x.dilation * _LANES
        staged.lead += (y.stride - y.kernel * y.dilation) * line
        r.settle(staged, t)
        r("SAVE", staged.register, source)
        finish.write(r, sums, output, g.output_channels, x.outputs * g.output_channels)
    return r


def _taps(r: Routine, x: Axis, count: int, staged: Pointer, sums: Sequence[str]) -> None:
    """Adds the products of the next word of weights, and moves `staged` past its taps."""
    weights, value, t = ("r2", "r3", "r4", "r5")[:count], "r6", "r7"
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
    for column, products in sorted(uses.items()):
        r.access("LDRB", value, staged, _LANES * column, t)
        for total, weight in products:
            product = value if (total, weight) == products[-1] else t
            if product == t:
                r("MOV", t, value)
            r("MULS", product, weight)
            r("ADD", total, product)
    staged.lead += _LANES * count * x.dilation
