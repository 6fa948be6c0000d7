"""Turns a pixel's patch into the pairs that `conv` multiplies."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantport.codegen.kernels.thumb1.routine import MAX_IMMEDIATE, Pointer, Routine
from quantport.codegen.windows import Geometry

STEP = 8  # bytes that four elements take as two pairs
_UNROLL = 2
_ONES = 0x00010001


def window_offsets(g: Geometry, channels: int) -> list[int]:
    """Of each element of a patch from its first, in the input."""
    taps = np.ndindex(g.y.kernel, g.x.kernel, channels)
    return [(y * g.y.dilation * g.x.size + x * g.x.dilation) * g.channels + c for y, x, c in taps]


def gather(offsets: Sequence[int], aligned: bool, tile: int) -> Routine:
    """Takes the first element in r0, and in r2 the pixel's place among the `tile` in a step.

    Of each four elements, it stores `x0 + x2 * 2**16` and `x1 + x3 * 2**16`. They are one word of
    the input if `aligned`.
    """
    r, source, target = Routine(), Pointer("r0"), Pointer("r2")
    even, odd, t, signs, mask, bias = "r3", "r4", "r1", "r5", "r6", "r7"
    if aligned:
        r.constant(t, _ONES)
        r("LSLS", bias, t, 7)
        r("LSLS", mask, t, 8)
        r("SUB", mask, t)
        r("LSLS", signs, t, 15)
        r("ADD", signs, bias)

    def load(register: str, offset: int) -> None:
        r.reach(source, offset, MAX_IMMEDIATE, t)
        r("MOVS", register, source.lead + offset)
        r("LDRSB", register, source.register, register)

    position = 0
    for first, quad, count in _runs(offsets):
        source.lead += first - position
        position = first + 4 * count
        for _ in r.repeat(count, _UNROLL, source, 4, t, target):
            if aligned:
                r.access("LDR", even, source, 0, t)
                r("EORS", even, signs)
                r("LSRS", odd, even, 8)
                for pair in even, odd:
                    r("ANDS", pair, mask)
                    r("SUB", pair, bias)
            else:
                for register, offset in zip((even, odd, signs, mask), quad, strict=True):
                    load(register, offset)
                for pair, upper in (even, signs), (odd, mask):
                    r("LSLS", upper, upper, 16)
                    r("ADD", pair, upper)
            r.settle(target, t)
            r("STM2", target.register, even, odd)
            source.lead += 4
            target.lead += STEP * (tile - 1)
    return r


def _runs(offsets: Sequence[int]) -> Iterator[tuple[int, list[int], int]]:
    """Fours that each lie 4 bytes after the last: where they start, their shape, and how many.
    The last four is filled with an element that its weights of zero ignore."""
    quads = np.pad(offsets, (0, -len(offsets) % 4), "edge").reshape(-1, 4)
    breaks = np.flatnonzero(np.any(np.diff(quads, axis=0) != 4, axis=1)) + 1
    for run in np.split(quads, breaks):
        yield int(run[0, 0]), (run[0] - run[0, 0]).tolist(), len(run)
