"""The matrix product behind convolutions and dense layers: patches times packed weights.

SMLAD multiplies two neighbouring taps of a patch by those of a channel's weights. A tile is as
many pixels and channels as have registers for their sums, so that each load serves several.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple

import numpy as np

from quantport.codegen.kernels.dsp.finish import Finish
from quantport.codegen.kernels.dsp.packing import STACKED, Packing
from quantport.codegen.kernels.dsp.registers import Value
from quantport.codegen.kernels.dsp.routine import Pointer, Routine, cheapest


class Tile(NamedTuple):
    pixels: int
    channels: int  # even
    unroll: int  # rounds in the inner loop
    counter_in_register: bool = False


Sums = dict[tuple[int, int], list[Value]]  # by channel and pixel; one word each, or two

_SHAPES = [(2, 4), (4, 2), (3, 2), (2, 2), (1, 8), (1, 6), (1, 4), (1, 2)]
_UNROLLS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20)
_TRIAL_MACS = 128  # in the inner loops by which shapes are compared
_LEAD = 4  # with a register one word behind its pointer, a loop's last load can move it on


@dataclass(frozen=True)
class Product:
    """Its routines take the patches, the packed weights, the output and a number of tiles."""

    depth: int  # a multiple of `taps`
    channels: int
    pitch: int  # bytes from one patch to the next
    output_pitch: int  # bytes from one pixel to the next
    packing: Packing
    bias: Literal["first", "last"] | None  # first is free, but is scaled with the weights
    finish: Finish | None  # without one, the sums themselves are stored
    wide: bool = False  # the sums have 64 bits; they are never scaled
    narrow: bool = False  # the patch is int8, and so its taps come in the order 0, 2, 1, 3

    @property
    def taps(self) -> int:
        """Those of a round: what one pass over a tile's channels takes."""
        return 4 if self.narrow else self.packing.taps

    @property
    def itemsize(self) -> int:
        return self.finish.itemsize if self.finish else 8 if self.wide else 4

    def pack(
        self, tile: Tile, weights: np.ndarray, biases: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        """For each tile of channels: its biases, weights and factors, in reading order."""
        words = self.packing.words(weights)
        rounds = words.reshape(len(words), self.depth // self.taps, -1)
        starts = np.pad(biases, (0, self.channels % 2)).reshape(-1, 2)
        if self.packing is STACKED:
            starts[:, 1] = starts[:, 0] + 256 * starts[:, 1]
        starts = starts.astype("<i8" if self.wide else "<i4").view("<u4")
        starts = starts if self.bias == "first" else starts[:, :0]
        last = np.column_stack([*[biases] * (self.bias == "last"), factors]).astype("<u4")
        parts = []
        for first in range(0, self.channels, tile.channels):
            pairs = slice(first // 2, (first + tile.channels) // 2)
            parts += [
                np.hstack([starts[pairs], rounds[pairs, 0]]),
                rounds[pairs, 1:].swapaxes(0, 1),
            ]
            parts.append(last[first : first + tile.channels][::-1])
        return np.concatenate([part.ravel() for part in parts])

    def routine(self, tile: Tile, tiles: int = 1) -> Routine:
        """`tiles` is how many a call is expected to ask for."""
        asm = Routine()
        patches, weights = map(asm.pointer, asm.arguments[:2])
        asm.settle(patches, _LEAD)
        asm.settle(weights, _LEAD)
        output, start = asm.save(asm.arguments[2]), asm.save(weights.register)
        numbers = (n for finish in self._finishes for n in finish.constants)
        slots = {n: asm.save(asm.constant(n)) for n in dict.fromkeys(numbers)}

        def channels(count: int) -> None:
            sums = self._accumulate(asm, tile._replace(channels=count), patches, weights)
            patches.move(-self.depth * (1 if self.narrow else 2))
            to = Pointer(asm.restore(output))
            constant = cache(lambda number: asm.restore(slots[number]))
            # Backward, so that the last store is at the pointer and can move it on.
            for channel in reversed(range(count)):
                self._store(asm, sums, channel, tile.pixels, weights, to, constant)
            to.move(count * self.itemsize)
            asm.settle(to)
            asm.save(to.register, output)

        with asm.loop(asm.arguments[3], tiles):
            for _ in asm.repeat(self.channels // tile.channels):
                channels(tile.channels)
            if rest := self.channels % tile.channels:
                channels(rest)
            patches.move(tile.pixels * self.pitch)
            asm.op("RESTORE", start, into=weights.register)
            weights.lead = _LEAD
            if gap := tile.pixels * self.output_pitch - self.channels * self.itemsize:
                to = asm.restore(output)
                asm.add(to, gap)
                asm.save(to, output)
        return asm

    def _accumulate(self, asm: Routine, tile: Tile, patches: Pointer, weights: Pointer) -> Sums:
        """The first round starts the sums, so it stays outside the loop."""
        totals: Sums = {}

        rounds = self.depth // self.taps
        passes = (rounds - 1) // tile.unroll
        looped = passes * tile.unroll if passes > 1 else 0
        for _ in range(rounds - looped):
            self._round(asm, tile, patches, weights, totals)
        if looped:
            asm.settle(patches, _LEAD)
            asm.settle(weights, _LEAD)
        for _ in asm.repeat(looped, tile.unroll, in_register=tile.counter_in_register):
            self._round(asm, tile, patches, weights, totals)
        return totals

    def _round(
        self, asm: Routine, tile: Tile, patches: Pointer, weights: Pointer, totals: Sums
    ) -> None:
        """Values are loaded where they are first used, to hold their registers briefly."""

        @cache
        def word(offset: int) -> Value:
            return asm.load("LDR", patches, offset)

        @cache
        def pair(pixel: int, step: int) -> Value:
            if self.narrow:
                return asm.op("SXTB16", word(pixel * self.pitch), 8 * step)
            return word(pixel * self.pitch + 4 * step)

        for even in range(0, tile.channels, 2):
            starting = self.bias == "first" and (even, 0) not in totals
            words = range(starting * (1 + self.wide))
            biases = [[asm.next_word(weights) for _ in words] for _ in range(2)]
            terms: Iterable[tuple[int, int, int, Value]] = (
                (pixel, unit + step, parity, weight)
                for unit in range(0, self.taps // 2, self.packing.taps // 2)
                for step, parity, weight in self.packing.read(asm, weights)
                for pixel in reversed(range(tile.pixels))
                if even + parity < tile.channels
            )
            if tile.pixels > tile.channels:  # hold the weights, and pass the pixels by them
                terms = sorted(terms, key=lambda term: -term[0])
            for pixel, step, parity, weight in terms:
                key, x = (even + parity, pixel), pair(pixel, step)
                totals[key] = self._add(asm, x, weight, totals.get(key), biases[parity])
        patches.move(4 if self.narrow else 2 * self.taps)

    def _add(
        self, asm: Routine, pair: Value, weight: Value, total: list[Value] | None, bias: list[Value]
    ) -> list[Value]:
        if self.wide:
            total = total or [asm.op("MOV", x) for x in bias] or [asm.constant(0), asm.constant(0)]
            asm.emit("SMLALD", *total, pair, weight, writes=tuple(total))
            return total
        if total:
            return [asm.op("SMLAD", pair, weight, *total, into=total[0])]
        return [asm.op("SMLAD" if bias else "SMUAD", pair, weight, *bias)]

    @property
    def _finishes(self) -> list[Finish]:
        """Of an even channel and an odd one. After a first bias, they undo the weights' scale."""
        scales = self.packing.scales if self.bias == "first" else (0, 0)
        return [self.finish.scaled(bits) for bits in scales] if self.finish else []

    def _store(
        self,
        asm: Routine,
        sums: Sums,
        channel: int,
        pixels: int,
        weights: Pointer,
        to: Pointer,
        constant: Callable[[int], Value],
    ) -> None:
        scale = self.packing.scales[channel % 2]
        bias = asm.next_word(weights) if self.bias == "last" else None
        finish = self._finishes[channel % 2] if self.finish else None
        factors = finish.factors(asm, weights, constant) if finish else []
        for pixel in reversed(range(pixels)):
            total, *upper = sums[channel, pixel]
            if channel % 2 and self.packing is STACKED:
                total = asm.op("SUB", total, *sums[channel - 1, pixel])
            if bias:
                total = (
                    asm.op("ADD_ASR", bias, total, scale) if scale else asm.op("ADD", bias, total)
                )
            elif scale and not self.bias:
                total = asm.op("ASR", total, scale)
            offset = pixel * self.output_pitch + channel * self.itemsize
            if finish:
                finish.store(asm, total, factors, to, offset)
            else:
                for index, word in enumerate([total, *upper]):
                    asm.store("STR", word, to, offset + 4 * index)


def _tuned(tile: Tile, rounds: int, cost: Callable[[Tile], float]) -> Tile:
    """The tile with the best inner loop."""
    tile = cheapest((tile._replace(unroll=min(n, rounds)) for n in _UNROLLS), cost)
    return cheapest((tile, tile._replace(counter_in_register=True)), cost)


@lru_cache(maxsize=256)
def best_tiles(product: Product, rows: int, width: int) -> list[Tile]:
    """For rows of `width` pixels: the main tile, and one for what is left of a row, if any is."""

    def cost(tiles: int) -> Callable[[Tile], float]:
        return lambda tile: product.routine(tile, tiles).cost(rows)

    def parts(shape: tuple[int, int]) -> list[tuple[Tile, int]]:
        pixels, channels = shape
        counts = (pixels, width // pixels), (width % pixels, 1)
        return [
            (Tile(n, channels, _TRIAL_MACS // (n * channels * product.taps)), count)
            for n, count in counts
            if n
        ]

    shapes = [(p, c) for p, c in _SHAPES if p <= width and c < product.channels + 2]
    shape = cheapest(shapes, lambda shape: sum(cost(count)(tile) for tile, count in parts(shape)))
    return [_tuned(tile, product.depth // product.taps, cost(n)) for tile, n in parts(shape)]
