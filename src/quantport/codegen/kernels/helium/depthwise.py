"""Depthwise convolution: a block of eight channels of one or two pixels at a time.

Helium cannot multiply two vectors and add to a third, so most of the work is widening and adding
products. Those of int8 are first added in pairs of taps, in 16-bit lanes. A 32-bit lane then
holds `odd * 65536 + even`, for two channels. One accumulator adds up these words as they are,
another their rounded high halves, and the even channel's sum is the difference at the end.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.helium.band import Band
from quantport.codegen.kernels.helium.finish import Finish
from quantport.codegen.kernels.helium.routine import VECTOR, WORD, Pointer, Routine
from quantport.codegen.unit import Unit

LANES = 8
_LONGEST_PERIOD = 32  # taps
_CYCLES_PER_TAP, _CYCLES_PER_BLOCK = 5, 12
_HALF = 1 << 16
# Added to the two products of a pair, or to the first alone. No low half is then negative, so
# none disturbs its high half, and the offsets all but cancel in a pair.
_OFFSETS = (0x3FFF, 0xBFFF)


def depthwise(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    finish, (height, width) = Finish(Epilogue.of_conv(op, node)), op.window.kernel
    taps = height * width
    periods = {taps, width, 2 * width} if height > 1 else {taps, LANES}
    periods = {period for period in periods if period <= min(taps, _LONGEST_PERIOD)}
    scatters = len(op.weight) // op.groups * LANES <= 2**16  # by offsets of 16 bits
    if not (1 < op.groups == node.inputs[0].shape[3] and periods and scatters):
        return None
    if not finish.is_exact or finish.dtype == ir.INT32 or finish.wide:
        return None
    band = Band.of(op.window, node, op.zero_point, slack=op.groups % LANES > 0)
    blocks = -(-op.groups // LANES) * len(op.weight) // op.groups
    band = band.in_strips(blocks * (taps * _CYCLES_PER_TAP + _CYCLES_PER_BLOCK))
    counted = [False, True] if op.groups % LANES and op.groups > LANES else [False]
    options = product([band.pixels], sorted(periods), (1, 2), counted)
    kernels = (_Depthwise(op, finish, band, *option) for option in options)
    kernel = min(kernels, key=lambda option: _Writer(option).r.cost(band.strips))

    def compute(pixels: int) -> str:
        routine = _Writer(replace(kernel, pixels=pixels)).r
        return f"{routine.define(unit, 'taps')}(band, weights, to);"

    return band.code("depthwise", compute, {"weights": kernel.constants})


@dataclass(frozen=True)
class _Depthwise:
    op: ir.Conv
    finish: Finish
    band: Band
    pixels: int
    period: int  # taps in the body of the innermost loop
    tile: int  # pixels that share each load of weights
    counted: bool  # whether every block checks how many channels are left, to save code

    @property
    def multiplier(self) -> int:
        """Outputs for each input channel. Each is a block of its own, which scatters them."""
        return len(self.op.weight) // self.op.groups

    @property
    def paired(self) -> bool:
        """The high halves add up with saturation, so their offsets need room."""
        return self.band.geometry.input.dtype == ir.INT8 and self.finish.epilogue.bound < 2**30

    @cached_property
    def constants(self) -> np.ndarray:
        """For each block: the even and the odd biases, the taps, and the rescale's constants."""
        weights, biases = self.op.weight.reshape(len(self.op.weight), -1), folded_bias(self.op)
        periods, rest = divmod(weights.shape[1], self.period)
        singles = periods * (self.period % 2) + rest % 2
        pairs = (weights.shape[1] - singles) // 2
        surplus = pairs * (sum(_OFFSETS) - _HALF) + singles * _OFFSETS[0]
        parts = []
        for start, copy in product(range(0, self.op.groups, LANES), range(self.multiplier)):
            inputs = np.minimum(np.arange(start, start + LANES), self.op.groups - 1)
            block = inputs * self.multiplier + copy
            even, odd = biases[block[::2]], biases[block[1::2]]
            if self.paired:
                odd = odd - surplus - pairs  # each pair's low halves carry one
                even = even - surplus + odd * _HALF
            parts += [even.astype(ir.INT32), odd.astype(ir.INT32), weights[block].T]
            if len(self.finish.constants):
                parts += [self.finish.constants[:, block[half::2]] for half in range(2)]
        return np.frombuffer(b"".join(part.tobytes() for part in parts), ir.INT8)


class _Writer:
    """Of a routine of (band, constants, output)."""

    def __init__(self, k: _Depthwise) -> None:
        self.k, band = k, k.band
        r = self.r = Routine()
        source, self.constants, self.target = r.arguments
        source.aligned, self.constants.aligned = band.pixel % WORD == 0, True
        self.dtype, self.taps = band.geometry.input.dtype, band.taps
        self.blocks = -(-k.op.groups // LANES) if k.counted else k.op.groups // LANES

        passes = len(self.taps) // k.period, k.multiplier, self.blocks
        self.counters = [r.register() if count > 1 else None for count in passes]
        pixel_counter = None if any(self.counters) else r.register()
        self.left = r.register() if k.counted else None  # channels
        for value in (*_OFFSETS, _HALF // 2) if k.paired else ():
            r.scalar(value)
        offsets = product(self.taps[: k.period], range(min(k.pixels, k.tile)))
        self.places = self.spread(source, {tap + pixel * band.pitch for tap, pixel in offsets})
        if k.op.groups % LANES and not k.counted:
            r.predicate(k.op.groups % LANES, 16)
        for _ in r.repeat(k.pixels // k.tile, pixel_counter):
            self.tile(k.tile)
        if k.pixels % k.tile:
            self.tile(1)

    def spread(self, source: Pointer, offsets: set[int]) -> dict[int, tuple[Pointer, int]]:
        """A pointer and its own offset for each. Each pointer stands amid those that it reaches."""
        span = 2 * (127 - 2 * LANES) * self.dtype.itemsize
        clusters: list[list[int]] = []
        for offset in sorted(offsets):
            if not clusters or offset - clusters[-1][0] > span:
                clusters.append([])
            clusters[-1].append(offset)
        shares = np.array_split(range(len(clusters)), min(len(clusters), self.r.forks_left + 1))
        places: dict[int, tuple[Pointer, int]] = {}
        for share in reversed(shares):  # the source itself moves last
            first = clusters[share[0]]
            middle = (first[0] + first[-1]) // (2 * WORD) * WORD
            pointer = self.r.fork(source, middle) if share[0] else source
            places |= {at: (pointer, at - middle) for n in share for at in clusters[n]}
        source.move(middle)
        self.r.settle(source)
        return places

    def advance(self, distance: int, outputs: int = 0) -> None:
        for pointer in {pointer for pointer, _ in self.places.values()}:
            pointer.move(distance)
        self.target.move(outputs * self.k.finish.dtype.itemsize)

    def tile(self, pixels: int) -> None:
        k, r, done = self.k, self.r, self.blocks * LANES
        if self.left:
            r.set(self.left, k.op.groups)
        for _ in r.repeat(self.blocks, self.counters[2]):
            if self.left:
                r.emit("vctp.16", self.left)
                r.emit("sub", self.left, self.left, LANES)
            self.block(pixels, predicated=k.counted)
            self.advance(LANES * self.dtype.itemsize, LANES * k.multiplier)
        if done < k.op.groups:
            self.block(pixels, predicated=True)
        self.constants.move(-k.constants.nbytes)
        outputs = (pixels * k.op.groups - done) * k.multiplier
        self.advance(pixels * k.band.pitch - done * self.dtype.itemsize, outputs)

    def block(self, pixels: int, *, predicated: bool) -> None:
        k, r, dtype = self.k, self.r, self.k.finish.dtype
        for _ in r.repeat(k.multiplier, self.counters[1]):
            results = k.finish.results(r, self.scaled_sums(pixels))
            indices = r.indices(k.multiplier) if k.multiplier > 1 else None
            for x in results:
                if indices:
                    r.scatter(x, self.target, indices, dtype, predicated=predicated)
                else:
                    r.store(x, self.target, 0, dtype, 16, predicated)
                self.advance(0, len(k.op.weight))
            r.release(*filter(None, [indices]))
            self.advance(0, 1 - pixels * len(k.op.weight))
        self.advance(0, -k.multiplier)

    def scaled_sums(self, pixels: int) -> list[list[str]]:
        """Those of the even and of the odd channels, for each pixel."""
        k, r = self.k, self.r
        sums = [
            [r.load(self.constants, half * VECTOR, ir.INT32, 32) for half in range(2)]
            for _ in range(pixels)
        ]
        self.constants.move(2 * VECTOR)
        periods, rest = divmod(len(self.taps), k.period)
        distance = self.taps[k.period % len(self.taps)]
        for _ in r.repeat(periods, self.counters[0]):
            self.accumulate(sums, self.taps[: k.period])
            self.advance(distance)
        self.accumulate(sums, self.taps[:rest])
        self.advance(-periods * distance)
        for even, odd in sums if k.paired else ():
            r.emit("vmla.s32", even, odd, r.scalar(-_HALF))
        for half, row in np.ndindex(2, len(k.finish.constants)):
            factors = r.load(self.constants, 0, ir.INT32, 32)
            self.constants.move(VECTOR)
            for halves in sums:
                k.finish.scale(r, halves[half], row, factors)
            r.release(factors)
        return sums

    def accumulate(self, sums: list[list[str]], taps: list[int]) -> None:
        r, pitch = self.r, self.k.band.pitch
        together, add = (2, _add_pair) if self.k.paired else (1, _add_tap)
        for first in range(0, len(taps), together):
            group = taps[first : first + together]
            weights = [r.load(self.constants, n * LANES, ir.INT8, 16) for n in range(len(group))]
            self.constants.move(len(group) * LANES)
            for pixel, (even, odd) in enumerate(sums):
                xs = [r.load(*self.places[tap + pixel * pitch], self.dtype, 16) for tap in group]
                add(r, xs, weights, even, odd)
                r.release(*xs)
            r.release(*weights)


def _add_pair(r: Routine, xs: list[str], weights: list[str], even: str, odd: str) -> None:
    for x, w, offset in zip(xs, weights, _OFFSETS, strict=False):
        r.emit("vmlas.s16", x, w, r.scalar(offset))
    if len(xs) == 2:
        r.emit("vadd.i32", xs[0], *xs)
    r.emit("vqrdmlah.s32", odd, xs[0], r.scalar(_HALF // 2))
    r.emit("vadd.i32", even, even, xs[0])


def _add_tap(r: Routine, xs: list[str], weights: list[str], even: str, odd: str) -> None:
    for half, total in ("b", even), ("t", odd):
        products = r.compute(f"vmull{half}.s16", *xs, *weights)
        r.emit("vadd.i32", total, total, products)
        r.release(products)
