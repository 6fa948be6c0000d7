"""The matrix product behind convolutions and dense layers: patches times packed weights.

A word of weights holds two neighbouring taps of two output channels: the even channel in bytes
0 and 2, the odd one in bytes 1 and 3. SXTB16 makes an int16 pair of either, and SMLAD multiplies
that by a pair of activations. A tile is as many pixels and channels as have registers for sums.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from quantport.targets.c.dsp.finish import Finish
from quantport.targets.c.dsp.registers import Value
from quantport.targets.c.dsp.routine import Pointer, Routine, cheapest


class Sums(Enum):
    # The word is multiplied as it is, which gives 256 * odd + even and spares an SXTB16 and a
    # register. The even channel is taken off at the end. The odd one's sum must fit 24 bits.
    STACKED = auto()
    SPLIT = auto()  # both channels are widened
    WIDE = auto()  # likewise, into 64 bits


class Tile(NamedTuple):
    pixels: int
    channels: int  # even
    unroll: int = 4  # steps, each of two taps, in the inner loop
    counter_in_register: bool = False


_SHAPES = [(2, 4), (4, 2), (3, 2), (2, 2), (1, 8), (1, 6), (1, 4), (1, 2)]
_UNROLLS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20)
_LEAD = 4  # with a register one word behind its pointer, a loop's last load can move it on


@dataclass(frozen=True)
class Product:
    """Its routines take the patches, the packed weights, the output and a number of tiles."""

    depth: int  # even; for `narrow`, a multiple of 4
    channels: int
    pitch: int  # bytes from one patch to the next
    output_pitch: int  # bytes from one pixel to the next
    sums: Sums
    finish: Finish | None  # without one, the sums themselves are stored
    narrow: bool = False  # the patch is int8, and so its taps come in the order 0, 2, 1, 3

    def pack(
        self, tile: Tile, weights: np.ndarray, biases: np.ndarray, multipliers: np.ndarray | None
    ) -> np.ndarray:
        """For each tile of channels: its biases, weights and multipliers, in reading order."""
        odd = self.channels % 2
        weights = np.pad(weights.astype(np.int64), ((0, odd), (0, 0)))
        biases = np.pad(biases, (0, odd))
        if self.sums is Sums.STACKED:
            halves = weights[0::2] + 256 * weights[1::2]
            biases[1::2] = biases[0::2] + 256 * biases[1::2]
        else:
            halves = weights[0::2] % 256 + 256 * weights[1::2]
        words = np.ascontiguousarray(halves, "<i2").view("<u4")  # by channel pair and step
        starts = biases.astype("<i8" if self.sums is Sums.WIDE else "<i4").view("<u4")
        starts = starts.reshape(len(words), -1)
        parts = []
        for first in range(0, self.channels, tile.channels):
            pairs = slice(first // 2, (first + tile.channels) // 2)
            parts += [np.hstack([words[pairs, :1], starts[pairs]]), words[pairs, 1:].T]
            if multipliers is not None:
                parts.append(multipliers[first : first + tile.channels][::-1].astype("<u4"))
        return np.concatenate([part.ravel() for part in parts])

    def routine(self, tile: Tile, tiles: float = 1) -> Routine:
        asm = Routine()
        patches, weights = map(asm.pointer, asm.arguments[:2])
        asm.settle(patches, _LEAD)
        asm.settle(weights, _LEAD)
        output = asm.save(asm.arguments[2])
        with_count = asm.arguments[3]
        finishes = self._finishes()
        addends = {
            finish: asm.save(asm.constant(finish.addend)) for finish in dict.fromkeys(finishes)
        }

        def channels(count: int) -> None:
            totals = self._accumulate(asm, tile, count + count % 2, patches, weights)
            to = Pointer(asm.restore(output))
            if finishes:
                loaded = {finish: asm.restore(slot) for finish, slot in addends.items()}
                self._rescale(asm, totals[:count], weights, to, [(f, loaded[f]) for f in finishes])
            else:
                self._store(asm, totals[:count], to)
            to.move(count * self._itemsize)
            asm.settle(to)
            asm.save(to.register, output)

        start = asm.save(weights.register)
        with asm.loop(with_count, tiles):
            for _ in asm.repeat(self.channels // tile.channels):
                channels(tile.channels)
            if rest := self.channels % tile.channels:
                channels(rest)
            patches.move(tile.pixels * self.pitch)
            asm.op("RESTORE", start, into=weights.register)
            weights.lead = _LEAD
            if gap := tile.pixels * self.output_pitch - self.channels * self._itemsize:
                to = asm.restore(output)
                asm.add(to, gap)
                asm.save(to, output)
        return asm

    @property
    def _itemsize(self) -> int:
        return self.finish.itemsize if self.finish else 8 if self.sums is Sums.WIDE else 4

    def _finishes(self) -> list[Finish]:
        """Of an even channel and an odd one."""
        if not self.finish:
            return []
        return [self.finish, self.finish.scaled(8 if self.sums is Sums.STACKED else 0)]

    def _accumulate(
        self, asm: Routine, tile: Tile, channels: int, patches: Pointer, weights: Pointer
    ) -> list[list[list[Value]]]:
        """The sums by channel and pixel; each is one word or two."""
        totals: list[list[list[Value]]] = [[] for _ in range(channels)]

        def multiply(channel: int, pairs: list[Value], weight: Value, bias: list[Value]) -> None:
            for pixel, pair in enumerate(pairs):
                if self.sums is Sums.WIDE:
                    if bias:
                        copied = [asm.op("MOV", x) for x in bias] if pair is not pairs[-1] else bias
                        totals[channel].append(copied)
                    low, high = totals[channel][pixel]
                    asm.emit("SMLALD", low, high, pair, weight, writes=(low, high))
                elif bias:
                    totals[channel].append([asm.op("SMLAD", pair, weight, *bias)])
                else:
                    (total,) = totals[channel][pixel]
                    asm.op("SMLAD", pair, weight, total, into=total)

        def step(pairs: list[Value]) -> None:
            for even in range(0, channels, 2):
                word = asm.next_word(weights)
                first, words = not totals[even], 2 if self.sums is Sums.WIDE else 1
                biases = [[asm.next_word(weights) for _ in range(words * first)] for _ in range(2)]
                odd = word if self.sums is Sums.STACKED else asm.op("SXTB16", word, 8)
                multiply(even + 1, pairs, odd, biases[1])
                multiply(even, pairs, asm.op("SXTB16", word, 0), biases[0])

        def next_words() -> None:
            pixels = reversed(range(tile.pixels))
            words = [asm.load("LDR", patches, pixel * self.pitch) for pixel in pixels][::-1]
            patches.move(4)
            for rotation in (0, 8) if self.narrow else ():
                step([asm.op("SXTB16", word, rotation) for word in words])
            if not self.narrow:
                step(words)

        count = self.depth // (4 if self.narrow else 2)
        next_words()
        rest, passes = (count - 1) % tile.unroll, (count - 1) // tile.unroll
        for _ in range(rest if passes > 1 else count - 1):
            next_words()
        if passes > 1:
            asm.settle(patches, _LEAD)
            asm.settle(weights, _LEAD)
            for _ in asm.repeat(
                count - 1 - rest, tile.unroll, in_register=tile.counter_in_register
            ):
                next_words()
        patches.move(-4 * count)
        return totals

    def _rescale(
        self,
        asm: Routine,
        totals: list[list[list[Value]]],
        weights: Pointer,
        to: Pointer,
        finishes: list[tuple[Finish, Value]],
    ) -> None:
        """Backward, so that the last store is at the pointer and can move it on."""
        for channel, pixels in reversed(list(enumerate(totals))):
            multiplier = asm.next_word(weights)
            finish, addend = finishes[channel % 2]
            for pixel, (total,) in reversed(list(enumerate(pixels))):
                if channel % 2 and self.sums is Sums.STACKED:
                    total = asm.op("SUB", total, *totals[channel - 1][pixel])
                offset = pixel * self.output_pitch + channel * self._itemsize
                finish.store(asm, total, multiplier, addend, to, offset)

    def _store(self, asm: Routine, totals: list[list[list[Value]]], to: Pointer) -> None:
        for channel, pixels in enumerate(totals):
            for pixel, words in enumerate(pixels):
                for index, word in enumerate(words):
                    offset = pixel * self.output_pitch + channel * self._itemsize + 4 * index
                    asm.store("STR", word, to, offset)


@lru_cache(maxsize=256)
def best_tiles(product: Product, rows: int, width: int) -> list[Tile]:
    """For rows of `width` pixels: the main tile, and one for what is left of a row, if any is."""

    def cost(tile: Tile, tiles: int) -> float:
        return product.routine(tile, tiles).cost(rows)

    def parts(shape: tuple[int, int]) -> list[tuple[Tile, int]]:
        pixels, channels = shape
        counts = (pixels, width // pixels), (width % pixels, 1)
        return [(Tile(size, channels), count) for size, count in counts if size]

    def tuned(tile: Tile, tiles: int) -> Tile:
        unrolls = (tile._replace(unroll=min(n, product.depth // 2)) for n in _UNROLLS)
        tile = cheapest(unrolls, lambda option: cost(option, tiles))
        options = (tile, tile._replace(counter_in_register=True))
        return cheapest(options, lambda option: cost(option, tiles))

    shapes = [
        (pixels, channels)
        for pixels, channels in _SHAPES
        if pixels <= width and (channels < product.channels + 2)
    ]
    shape = cheapest(shapes, lambda shape: sum(cost(*part) for part in parts(shape)))
    return [tuned(*part) for part in parts(shape)]
