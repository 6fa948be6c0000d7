"""The matrix product under convolutions, linear layers and `MatMul`.

A tile is a few pixels by a few output channels. Each of its sums lives in a core register, to
which one instruction adds the products of a whole vector. The constants of a block of channels
lie in the order they are read, and serve every pixel before the next block starts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantport import ir
from quantport.codegen.kernels.helium.finish import Finish
from quantport.codegen.kernels.helium.routine import VECTOR, WORD, Routine

LANES = 4  # sums that leave in one vector
_SUMS = ("r0", "r2", "r4", "r6", "r8", "r10", "r12", "lr")  # only even registers can be one
_WIDE_SUMS = (("r4", "r5"), ("r6", "r7"), ("r8", "r9"), ("r10", "r11"))
_WIDE_SPARE = "r12"
_NEAR = 96  # the distance at which one pointer still serves two pixels, in units of an access
_UNROLLS = (2, 3, 4, 6, 8)  # a longer body would save little, and crowd the cache


@dataclass(frozen=True)
class Rows:
    """Where the elements lie that each pixel multiplies. Distances are in bytes."""

    dtype: np.dtype
    pitch: int  # from one pixel to the next
    length: int  # adjacent elements in a run
    runs: int = 1
    spacing: int = 0  # from one run to the next
    aligned: bool = False  # whether every run starts on a word


@dataclass(frozen=True)
class Product:
    """A routine of (rows, constants, output), which computes `pixels` by `outputs` results."""

    rows: Rows
    finish: Finish
    pixels: int
    outputs: int
    output_pitch: int  # in elements
    weights: np.dtype = ir.INT8
    nibbles: bool = False  # whether the weights of two neighbouring channels share bytes
    tile: tuple[int, int] = (1, LANES)  # pixels and channels
    unroll: int = 1  # steps in a loop's body

    def tuned(self, calls: float) -> "Product":
        """With the tile and the unrolling that cost least."""
        tiles = [(1, LANES)]
        if not self.finish.wide and self.pixels > 1:
            tiles = [(2, LANES)]
        elif not self.finish.wide and self.finish.dtype != ir.INT32:
            tiles.append((1, 2 * LANES))
        unrolls = {min(unroll, self.steps // 2 + 1) for unroll in _UNROLLS}
        options = (replace(self, tile=t, unroll=n) for t in tiles for n in sorted(unrolls))
        return min(options, key=lambda option: option.routine.cost(calls))

    @property
    def lanes(self) -> int:
        """Products in a step. A short run of bytes takes wide lanes, if it then fills them."""
        bytewise = self.rows.dtype.itemsize == self.weights.itemsize == 1
        return VECTOR if bytewise and self.rows.length != VECTOR // 2 else VECTOR // 2

    @property
    def steps(self) -> int:
        return self.rows.runs * -(-self.rows.length // self.lanes)

    @property
    def tail(self) -> int:
        """Elements in the last step of a run, if it is not full."""
        return self.rows.length % self.lanes

    def weight_bytes(self, elements: int) -> int:
        """Of one channel in one step."""
        return -(-elements * self.weights.itemsize // WORD) * WORD

    def bias_bytes(self, channels: int) -> int:
        return channels * self.finish.epilogue.accumulator.itemsize

    def block_bytes(self, channels: int) -> int:
        """Of the biases and the weights, which the rescale's constants follow."""
        run = self.weight_bytes(self.rows.length - self.tail) + self.weight_bytes(self.tail)
        stored = -(-channels // 2) if self.nibbles else channels
        return self.bias_bytes(channels) + stored * self.rows.runs * run

    def pack(self, weights: np.ndarray, biases: np.ndarray, first: int) -> bytes:
        """The constants of the channels from `first` on. `weights` has a row for each channel.

        The routine reads whole vectors, and so may read up to one past the end.
        """
        parts = []
        for start in range(first, first + self.outputs, self.tile[1]):
            block = np.arange(start, min(start + self.tile[1], first + self.outputs))
            parts.append(biases[block].astype(self.finish.epilogue.accumulator).tobytes())
            stored = weights[block]
            if self.nibbles:
                stored = np.pad(stored, ((0, len(block) % 2), (0, 0)))
                stored = stored[::2] << 4 | stored[1::2] & 15
            for run in np.split(stored, self.rows.runs, axis=1):
                for at in range(0, self.rows.length, self.lanes):
                    step = run[:, at : at + self.lanes]
                    padding = self.weight_bytes(step.shape[1]) - step.shape[1]
                    parts.append(np.pad(step, ((0, 0), (0, padding))).tobytes())
            if len(self.finish.constants):
                for lanes in _vectors(block):
                    parts.append(self.finish.constants[:, np.resize(lanes, LANES)].tobytes())
        return b"".join(parts)

    @cached_property
    def routine(self) -> Routine:
        return _Writer(self).r


def _vectors(channels: np.ndarray) -> list[np.ndarray]:
    """Which of a block's channels leave in which vector."""
    return [channels] if len(channels) <= LANES else [channels[::2], channels[1::2]]


class _Writer:
    def __init__(self, p: Product) -> None:
        self.p, self.bits = p, 8 * VECTOR // p.lanes
        wide, (pixels, channels) = p.finish.wide, p.tile
        sums = (_WIDE_SPARE, *sum(_WIDE_SUMS, ())) if wide else _SUMS[: pixels * channels]
        r = self.r = Routine(reserved=sums)
        source, self.constants, self.target = r.arguments
        source.aligned, self.constants.aligned = p.rows.aligned, True

        steps = p.rows.length // p.lanes
        self.run_unroll = p.rows.runs if p.steps < 2 * p.unroll else 1
        self.step_counter = r.register() if steps >= 2 * p.unroll else None
        self.run_counter = r.register() if p.rows.runs > self.run_unroll else None
        self.sources = [(source, pixel * p.rows.pitch) for pixel in range(pixels)]
        by_words = p.rows.aligned and self.bits == 8 * p.rows.dtype.itemsize
        if pixels > 1 and p.rows.pitch > _NEAR * (WORD if by_words else 1):
            self.sources[1] = r.fork(source, p.rows.pitch), 0
        self.holds = p.pixels > pixels and not wide  # a block's constants, from tile to tile
        # Without a loop, the first step can start each sum, and one addition bring four biases.
        self.adds_biases = self.holds and not (self.step_counter or self.run_counter)
        inner = r.register() if p.pixels >= 2 * pixels or p.outputs >= 2 * channels else None
        self.pixel_counter = inner  # the blocks have it if the pixels need no loop
        outer = None if p.pixels >= 2 * pixels else inner

        if p.tail:
            r.predicate(p.tail, self.bits)
        for _ in r.repeat(p.outputs // channels, outer):
            self.block(channels)
        if p.outputs % channels:
            self.block(p.outputs % channels)

    def block(self, channels: int) -> None:
        p, r = self.p, self.r
        count = len(_vectors(np.arange(channels))) * len(p.finish.constants)
        end = p.block_bytes(channels)
        self.held: dict[int, str] = {}  # vectors that all tiles share, by their offset
        if self.holds:
            if self.adds_biases:
                self.held[0] = r.load(self.constants, 0, ir.INT32, 32)
            if p.steps == 1 and count <= 1 and not p.nibbles and p.finish.dtype != ir.INT32:
                for at in range(p.bias_bytes(channels), end, p.weight_bytes(p.rows.length)):
                    self.held[at] = r.load(self.constants, at, p.weights, self.bits)
            for at in range(end, end + count * VECTOR, VECTOR):
                self.held[at] = r.load(self.constants, at, ir.INT32, 32)
        for _ in r.repeat(p.pixels // p.tile[0], self.pixel_counter):
            self.tile(p.tile[0], channels)
        if p.pixels % p.tile[0]:
            self.tile(1, channels)
        r.release(*self.held.values())
        self.constants.move(end + count * VECTOR)
        self.move_sources(-p.pixels * p.rows.pitch)
        self.target.move((channels - p.pixels * p.output_pitch) * p.finish.dtype.itemsize)

    def tile(self, pixels: int, channels: int) -> None:
        p, r, rows = self.p, self.r, self.p.rows
        registers = iter(_WIDE_SUMS if p.finish.wide else [(name,) for name in _SUMS])
        sums = [[next(registers) for _ in range(channels)] for _ in range(pixels)]
        partial = channels % LANES > 0
        if p.tail and partial:
            r.predicate(p.tail, self.bits)
        self.started = not self.adds_biases
        for pixel in sums if self.started else ():
            words = sum(pixel, ())
            for at in range(0, len(words), 2):
                pair = words[at : at + 2]
                r.access("ldrd" if len(pair) == 2 else "ldr", pair, self.constants, WORD * at)
        self.position = 0  # in the block's constants; what is held needs no loop, so this holds
        self.advance(p.bias_bytes(channels))
        for _ in r.repeat(rows.runs, self.run_counter, self.run_unroll):
            for _ in r.repeat(rows.length // p.lanes, self.step_counter, p.unroll):
                self.step(sums, p.lanes)
            if p.tail:
                self.step(sums, p.tail)
            self.move_sources(rows.spacing - rows.length * rows.dtype.itemsize)
        self.move_sources(pixels * rows.pitch - rows.runs * rows.spacing)

        self.position = p.block_bytes(channels)
        vectors = self.scaled(sums)
        if pixels == 2 and p.finish.dtype != ir.INT32:  # they narrow as halves of one vector
            (both,) = p.finish.results(r, [[x for (x,) in vectors]])
            results = [both, r.compute("vrev32.16", both)]
        else:
            results = p.finish.results(r, vectors)
        bits = 32 if channels <= LANES else 16
        if partial:
            r.predicate(channels, bits)
        for x in results:
            r.store(x, self.target, 0, p.finish.dtype, bits, partial)
            self.target.move(p.output_pitch * p.finish.dtype.itemsize)
        self.constants.move(-p.block_bytes(channels))

    def step(self, sums: Sequence[Sequence[tuple[str, ...]]], elements: int) -> None:
        """A short step reads only its own activations. Zeros then cancel the surplus weights."""
        p, r = self.p, self.r
        name = f"vmla{'l' * p.finish.wide}dav{'a' * self.started}.s{self.bits}"
        self.started = True
        activations = [
            r.load(at, offset, p.rows.dtype, self.bits, predicated=elements < p.lanes)
            for at, offset in self.sources[: len(sums)]
        ]
        channels = list(zip(*sums, strict=True))
        for channel, weights in enumerate(self.weights(len(channels), elements)):
            for total, x in zip(channels[channel], activations, strict=True):
                r.emit(name, *total, x, weights)
        r.release(*activations)
        self.move_sources(elements * p.rows.dtype.itemsize)

    def weights(self, channels: int, elements: int) -> Iterator[str]:
        """Lends those of each channel in turn."""
        p, r, bits = self.p, self.r, self.bits
        for channel in range(0, channels, 1 + p.nibbles):
            for stored in self.constant(0, p.weights, bits):
                if p.nibbles:
                    yield (high := r.compute(f"vshr.s{bits}", stored, 4))
                    r.release(high)
                    if channel + 1 == channels:
                        continue
                    r.emit(f"vshl.i{bits}", stored, stored, bits - 4)
                    r.emit(f"vshr.s{bits}", stored, stored, bits - 4)
                yield stored
            self.advance(p.weight_bytes(elements))

    def scaled(self, sums: Sequence[Sequence[tuple[str, ...]]]) -> list[list[str]]:
        """Moves each pixel's sums to vectors, and applies the factors that differ by channel."""
        finish, r = self.p.finish, self.r
        if finish.wide:
            for channel, (low, high) in enumerate(sums[0]):
                self.scale_wide(channel, low, high)
        layout = _vectors(np.arange(len(sums[0])))
        vectors = [[r.vector() for _ in layout] for _ in sums]
        for pixel, halves in zip(sums, vectors, strict=True):
            for x, lanes in zip(halves, layout, strict=True):
                for lane in range(min(len(lanes), 2)):
                    pair = [pixel[channel][-1] for channel in lanes[lane::2]]
                    if len(pair) == 2:
                        r.emit("vmov", f"{x}[{lane + 2}]", f"{x}[{lane}]", *pair)
                    else:
                        r.emit("vmov.32", f"{x}[{lane}]", *pair)
                if self.adds_biases:
                    r.emit("vadd.i32", x, x, self.held[0])
        rows = 0 if finish.wide else len(finish.constants)
        for half, row in np.ndindex(len(layout), rows):
            for factors in self.constant((half * rows + row) * VECTOR, ir.INT32, 32):
                for halves in vectors:
                    finish.scale(r, halves[half], row, factors)
        return vectors

    def scale_wide(self, channel: int, low: str, high: str) -> None:
        """Leaves the scaled sum in `high`, saturated."""
        r, uniform = self.r, self.p.finish.uniform

        def factor(row: int) -> str:
            if uniform:
                return r.set(_WIDE_SPARE, uniform[row])
            r.access("ldr", [_WIDE_SPARE], self.constants, row * VECTOR + channel * WORD)
            return _WIDE_SPARE

        r.emit("mul", high, high, factor(0))
        r.emit("umull", low, _WIDE_SPARE, low, _WIDE_SPARE)
        r.emit("add", high, high, _WIDE_SPARE)
        r.emit("sqrshrl", low, high, 64, factor(1))
        r.emit("sqshll", low, high, 32)

    def constant(self, offset: int, dtype: np.dtype, bits: int) -> Iterator[str]:
        """Lends a vector of the constants to the body of a `for`."""
        if held := self.held.get(self.position + offset):
            yield held
        else:
            yield (loaded := self.r.load(self.constants, offset, dtype, bits))
            self.r.release(loaded)

    def advance(self, distance: int) -> None:
        self.constants.move(distance)
        self.position += distance

    def move_sources(self, distance: int) -> None:
        for pointer in dict(self.sources):
            pointer.move(distance)
