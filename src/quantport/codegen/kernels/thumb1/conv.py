"""Convolution of int8 with two products from each multiplication.

    (x0 + x1 * 2**16) * (w1 + w0 * 2**16) = x0*w1 + (x0*w0 + x1*w1) * 2**16, modulo 2**32

The stray `x0*w1` is at most 2**14, so a shift by 16 that rounds removes it: ASRS leaves the
rounding in the carry, for the ADCS that accumulates. The wanted sum fits 16 bits for every input
unless both weights are -128, and a layer with such a pair is left to another kernel.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.thumb1.finish import OUTPUT, TABLE, Finish
from quantport.codegen.kernels.thumb1.gather import STEP, gather, window_offsets
from quantport.codegen.kernels.thumb1.routine import HIGH, Pointer, Routine, best_unrolled
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.weights import is_4_bit
from quantport.codegen.windows import Geometry

_LEAST_TILE = 3  # pixels; with fewer, unpacking the weights costs more than pairs save
_ROOMY = 4096  # bytes of patches that even a small layer may take


def paired_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    """Each weight serves a tile of pixels, which are taken in order across the ends of rows."""
    g, finish = Geometry.of(op.window, node), Finish.of(op, node)
    if not finish:
        return None
    rows = op.weight.reshape(len(op.weight), -1)
    quads = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).reshape(len(rows), -1, 4)
    steps, channels = quads.shape[1], op.weight.shape[3]
    room = max(_ROOMY, g.input.nbytes + g.output.nbytes) // (STEP * steps * op.groups)
    tiles = range(_LEAST_TILE, min(len(HIGH), g.pixels, room) + 1)
    if not tiles or np.any(np.maximum(quads[..., :2], quads[..., 2:]) == -128):
        return None

    bits = 4 if is_4_bit(rows) else 8
    product = _Product(finish, len(rows) // op.groups, g.output_channels, steps, bits)
    plans = {tile: product.routines(g.pixels, tile, op.groups) for tile in tiles}
    tile = min(plans, key=lambda tile: sum(r.cost(calls) for r, calls in plans[tile]))

    # A patch that meets padding is first copied to a line of the scratch.
    line = 4 * steps * (g.y.padded or g.x.padded)
    table = product.table(quads, folded_bias(op))
    body = render(
        "thumb1/conv.c.j2",
        op=op,
        g=g,
        tile=tile,
        steps=steps,
        words=table.size // op.groups,
        products=[routine.define(unit, "product") for routine, _ in plans[tile]],
        gather=gather(window_offsets(g, channels), channels % 4 == 0, tile).define(unit, "gather"),
        gather_line=line and gather(range(line), True, tile).define(unit, "gather"),
    )
    scratch = STEP * tile * steps * op.groups + line
    # A tile reads no later, and writes no sooner, than its pixels would one by one.
    return Code("conv", body, {"weights": table}, scratch, g.overlaps(buffered=True))


@dataclass(frozen=True)
class _Product:
    """A tile's patches times a group's weights. A step takes four elements of each patch."""

    finish: Finish
    outputs: int  # channels
    pitch: int  # of pixels in the output
    steps: int
    bits: int  # of a weight

    @property
    def mask(self) -> int:
        return 0x00010001 * (2**self.bits - 1)

    def table(self, quads: np.ndarray, biases: np.ndarray) -> np.ndarray:
        """Weights are stored unsigned. With 4 bits, odd steps have the high half of each byte."""
        codes = (quads[..., [2, 3, 0, 1]].astype(np.int16) + 2 ** (self.bits - 1)).astype(np.uint8)
        if self.bits == 4:
            codes = np.pad(codes, ((0, 0), (0, self.steps % 2), (0, 0)))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        words = np.ascontiguousarray(codes).view("<u4")[..., 0]
        return self.finish.table(biases - self.steps * self.mask, words)

    def routines(self, pixels: int, tile: int, groups: int) -> list[tuple[Routine, int]]:
        """For whole tiles and for any pixels left over, each with its number of calls."""
        uses = (tile, pixels // tile * groups), (pixels % tile, groups)
        return [(best_unrolled(partial(self._routine, n, tile), k), k) for n, k in uses if n]

    def _routine(self, pixels: int, tile: int, unroll: int) -> Routine:
        """Takes the patches, the table and the first output."""
        r, sums = Routine(), HIGH[:pixels]
        x, even, odd, a, b, mask, bias = "r0", "r2", "r3", "r4", "r5", "r6", "r7"

        def step(shift: int, ends_word: bool) -> None:
            r(*(("LDM", TABLE, even) if ends_word else ("LDR", even, TABLE, 0)))
            if shift:
                r("LSRS", even, even, shift)
            r("LSRS", odd, even, 8)
            for pair in even, odd:
                r("ANDS", pair, mask)
                r("SUB", pair, bias)
            for total in sums:
                r("LDM2", x, a, b)
                r("MULS", a, even)
                r("MULS", b, odd)
                if self.bits == 4:  # four such products fit 16 bits, and so do their strays
                    r("ADD", a, b)
                r("ASRS", a, a, 16)
                r("ADCS", a, mask)  # ADCS cannot reach the sum; the table takes the mask back
                if self.bits == 8:
                    r("ASRS", b, b, 16)
                    r("ADCS", a, b)
                r("ADD", total, a)
            r.add(x, STEP * (tile - pixels), a)

        output, end = r.save("r2"), r.end("r2", self.outputs, a)
        r.constant(mask, self.mask)
        r.constant(bias, 0x00010001 << self.bits - 1)
        slots = {register: r.save(register) for register in (x, mask, bias)}
        words, rest = divmod(self.steps, 8 // self.bits)
        with r.loop(OUTPUT, end, self.outputs, a):
            for register, slot in slots.items():
                r("RESTORE", register, slot)
            r("LDM", TABLE, a)
            for total in sums:
                r("MOV", total, a)
            for _ in r.repeat(words, unroll, Pointer(TABLE), 4, a):
                for shift in range(0, 8, self.bits):
                    step(shift, ends_word=shift + self.bits == 8)
            if rest:
                step(0, ends_word=True)
            self.finish.write(r, sums, output, self.pitch, 1)
        return r
