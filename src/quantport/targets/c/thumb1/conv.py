"""Convolution of int8 with two products from each multiplication.

    (x0 + x1 * 2**16) * (w1 + w0 * 2**16) = x0*w1 + (x0*w0 + x1*w1) * 2**16, modulo 2**32

The stray `x0*w1` is at most 2**14, so a shift by 16 that rounds removes it: ASRS leaves the
rounding in the carry, for the ADCS that accumulates. The wanted sum fits 16 bits for every input
unless both weights are -128, and a layer with such a pair is left to another kernel.
"""

import numpy as np

from quantport import ir
from quantport.targets.c.epilogue import folded_bias
from quantport.targets.c.kernel import Code
from quantport.targets.c.syntax import render
from quantport.targets.c.thumb1.finish import OUTPUT, TABLE, Finish
from quantport.targets.c.thumb1.routine import HIGH, Pointer, Routine
from quantport.targets.c.unit import Unit
from quantport.targets.c.windows import Geometry

_MASK, _BIAS = 0x00FF00FF, 0x00800080
_STEP = 8  # bytes that four elements of a patch take as two pairs
_LEAST_TILE = 3  # pixels; with fewer, unpacking the weights costs more than pairs save
_ROOMY = 4096  # bytes of patches that even a small layer may take
_UNROLLED_GATHER = 64  # elements


def paired_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    """Each weight serves a tile of pixels, which are taken in order across the ends of rows."""
    g, finish = Geometry.of(op.window, node), Finish.of(op, node)
    if not finish:
        return None
    rows = op.weight.reshape(len(op.weight), -1)
    quads = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).reshape(len(rows), -1, 4)
    steps, outputs = quads.shape[1], len(rows) // op.groups
    room = max(_ROOMY, g.input.nbytes + g.output.nbytes) // (_STEP * steps * op.groups)
    tiles = range(_LEAST_TILE, min(len(HIGH), g.pixels, room) + 1)
    if not tiles or np.any(np.maximum(quads[..., :2], quads[..., 2:]) == -128):
        return None

    def cheapest(pixels: int, tile: int, calls: int) -> tuple[float, Routine]:
        options = (_product(finish, g, outputs, steps, pixels, tile, n) for n in (1, 2, 4))
        return min(((r.cost(calls * op.groups), r) for r in options), key=lambda pair: pair[0])

    plans = {}
    for tile in tiles:
        whole, rest = divmod(g.pixels, tile)
        plans[tile] = [cheapest(tile, tile, whole), *([cheapest(rest, tile, 1)] if rest else [])]
    tile = min(plans, key=lambda tile: sum(cost for cost, _ in plans[tile]))

    words = np.ascontiguousarray(quads[..., [2, 3, 0, 1]]).view("<u4")[..., 0] ^ 0x80808080
    table = finish.table(folded_bias(op) - steps * _MASK, words)
    channels = op.weight.shape[3]
    body = render(
        "thumb1/conv.c.j2",
        op=op,
        g=g,
        tile=tile,
        steps=steps,
        words=table.size // op.groups,
        products=[routine.define(unit, "product") for _, routine in plans[tile]],
        offsets=_offsets(g, channels) if steps * 4 <= _UNROLLED_GATHER else None,
    )
    scratch = (_STEP * tile * op.groups + 4 * bool(channels % 4)) * steps
    # A tile reads no later, and writes no sooner, than its pixels would one by one.
    return Code("conv", body, {"weights": table}, scratch, g.overlaps(buffered=True))


def _product(
    finish: Finish, g: Geometry, outputs: int, steps: int, pixels: int, tile: int, unroll: int
) -> Routine:
    """Takes the patches, the table and the first output. A step has two pairs of each pixel."""
    r, sums = Routine(), HIGH[:pixels]
    x, even, odd, a, b, mask, bias = "r0", "r2", "r3", "r4", "r5", "r6", "r7"
    output, end = r.save("r2"), r.end("r2", outputs, a)
    r.constant(mask, _MASK)
    r.constant(bias, _BIAS)
    slots = {register: r.save(register) for register in (x, mask, bias)}
    with r.loop(OUTPUT, end, outputs, a):
        for register, slot in slots.items():
            r("RESTORE", register, slot)
        r("LDM", TABLE, a)
        for total in sums:
            r("MOV", total, a)
        for _ in r.repeat(steps, unroll, Pointer(TABLE), 4, a):
            r("LDM", TABLE, even)
            r("LSRS", odd, even, 8)
            for pair in even, odd:
                r("ANDS", pair, mask)
                r("SUB", pair, bias)
            for total in sums:
                r("LDM2", x, a, b)
                r("MULS", a, even)
                r("MULS", b, odd)
                r("ASRS", a, a, 16)
                r("ADCS", a, mask)  # ADCS cannot reach the sum; the table takes the mask back
                r("ASRS", b, b, 16)
                r("ADCS", a, b)
                r("ADD", total, a)
            r.add(x, _STEP * (tile - pixels), a)
        finish.write(r, sums, output, g.output_channels, 1)
    return r


def _offsets(g: Geometry, channels: int) -> list[int]:
    """Of each element of a patch from the first, in the input."""
    taps = np.ndindex(g.y.kernel, g.x.kernel, channels)
    return [(y * g.y.dilation * g.x.size + x * g.x.dilation) * g.channels + c for y, x, c in taps]
