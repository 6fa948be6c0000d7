"""Depthwise convolution, a channel at a time.

The channel is first copied to a padded int16 plane. Neighbours in a row then share a word, so
SMLAD takes two taps at once; no loop tests for padding; and the output can replace the input.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.dsp.finish import Finish
from quantport.codegen.kernels.dsp.registers import Value
from quantport.codegen.kernels.dsp.routine import Pointer, Routine, cheapest
from quantport.codegen.memory import Overlap
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.windows import Axis, Geometry

_MOST_SUMS = 8
_WIDEST_PIECE = 16  # taps of a kernel's row that are unrolled
_COPIES = (4, 8, 12, 16, 24)


class Tile(NamedTuple):
    rows: int
    columns: int
    kernel_rows: int  # unrolled
    copies: int = 8  # unrolled, in filling the plane


def depthwise(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    x, result, epilogue = node.inputs[0], node.output, Epilogue.of_conv(op, node)
    g, finish = Geometry.of(op.window, node), Finish.of_conv(op, node)
    if not (1 < op.groups == g.channels and finish):
        return None
    plane = Plane(g.y, g.x, g.channels, g.output_channels, x.dtype.itemsize, finish)
    routine = plane.routine(_best_tile(plane, g.batch)).define(unit, "planes")
    body = render("dsp/depthwise.c.j2", op=op, g=g, plane=plane, routine=routine)
    weights = plane.pack(op.weight[..., 0], folded_bias(op), finish.table(epilogue, len(op.weight)))
    in_place = (x.shape[3], x.dtype) == (result.shape[3], result.dtype)
    in_place &= g.batch == 1 or result.size <= x.size
    return Code("depthwise", body, {"weights": weights}, plane.nbytes, [Overlap()] * in_place)


@dataclass(frozen=True)
class Plane:
    """Its routine takes an image, the packed weights, the output and the plane."""

    y: Axis
    x: Axis
    channels: int
    output_channels: int
    itemsize: int  # of the input
    finish: Finish

    @property
    def pitch(self) -> int:
        """Bytes in a row."""
        x = replace(self.x, kernel=self.pieces * self.taps)
        return (x.extent(x.outputs) + 1) // 2 * 4

    @property
    def nbytes(self) -> int:
        return self.y.extent(self.y.outputs) * self.pitch

    @cached_property
    def taps(self) -> int:
        """Of a piece of a kernel's row. Pieces start on a word, and zeros fill the last."""
        kernel = self.x.kernel
        if kernel <= _WIDEST_PIECE:
            return kernel
        return min(range(_WIDEST_PIECE, _WIDEST_PIECE // 2, -2), key=lambda taps: -kernel % taps)

    @property
    def pieces(self) -> int:
        return -(-self.x.kernel // self.taps)

    @cached_property
    def pairs(self) -> range:
        """The first tap of each pair of weights. If windows start on odd columns too, any is."""
        odd_starts = self.x.stride % 2 and self.x.dilation == 1 < self.taps
        return range(self.taps - 1) if odd_starts else range(0, self.taps, 2)

    def pack(self, weights: np.ndarray, biases: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """For each channel: its bias, two pairs of weights to a word, and its factors."""
        firsts = np.array([*self.pairs, *[0] * (len(self.pairs) % 2)]).reshape(-1, 2)
        taps = np.hstack([firsts, firsts + 1]).ravel()
        rows = np.pad(weights, ((0, 0), (0, 0), (0, -self.x.kernel % self.taps)))
        padded = np.pad(rows.reshape(-1, self.taps), ((0, 0), (0, 1)))
        words = np.ascontiguousarray(padded[..., taps]).reshape(len(weights), -1).view("<u4")
        return np.column_stack([biases.astype("<u4"), words, factors])

    def routine(self, tile: Tile) -> Routine:
        asm = Routine()
        weights, plane = asm.pointer(asm.arguments[1]), asm.pointer(asm.arguments[3])
        image, output = asm.save(asm.arguments[0]), asm.save(asm.arguments[2])
        slots = {n: asm.save(asm.constant(n)) for n in self.finish.constants}
        record = 4 * (
            1 + self.finish.words + self.y.kernel * self.pieces * ((len(self.pairs) + 1) // 2)
        )
        size = self.finish.itemsize
        pixel = self.output_channels * size

        def band(rows: int, to: Pointer) -> None:
            whole, rest = divmod(self.x.outputs, tile.columns)
            for count, columns in (whole, tile.columns), (rest > 0, rest):
                for _ in asm.repeat(count):
                    totals = self._accumulate(asm, rows, columns, tile.kernel_rows, plane, weights)
                    factors = self.finish.factors(asm, weights, lambda n: asm.restore(slots[n]))
                    for (row, column), total in totals.items():
                        offset = (row * self.x.outputs + column) * pixel
                        self.finish.store(asm, total, factors, to, offset)
                    weights.move(-record)
                    plane.move(2 * columns * self.x.stride)
                    to.move(columns * pixel)
            plane.move(rows * self.y.stride * self.pitch - 2 * self.x.outputs * self.x.stride)
            to.move((rows - 1) * self.x.outputs * pixel)

        for _ in asm.repeat(self.channels):
            self._fill(asm, _take(asm, image, self.itemsize), plane, tile.copies)
            for _ in asm.repeat(self.output_channels // self.channels):
                to = _take(asm, output, size)
                for _ in asm.repeat(self.y.outputs // tile.rows):
                    band(tile.rows, to)
                if rest := self.y.outputs % tile.rows:
                    band(rest, to)
                asm.release(to)
                plane.move(-self.y.outputs * self.y.stride * self.pitch)
                weights.move(record)
        return asm

    def _fill(self, asm: Routine, image: Pointer, plane: Pointer, copies: int) -> None:
        """Copies the pixels that some window reads; the padding around them never changes."""
        rows, columns = (
            max(min(axis.size, axis.extent(axis.outputs) - axis.before), 0)
            for axis in (self.y, self.x)
        )
        pixel, corner = (
            self.channels * self.itemsize,
            self.y.before * self.pitch + 2 * self.x.before,
        )
        for _ in asm.repeat(rows, max(copies // max(columns, 1), 1), in_register=True):
            for _ in asm.repeat(columns, copies, in_register=True):
                element = asm.load("LDRSB" if self.itemsize == 1 else "LDRSH", image)
                asm.store("STRH", element, plane, corner)
                image.move(pixel)
                plane.move(2)
            image.move((self.x.size - columns) * pixel)
            plane.move(self.pitch - 2 * columns)
        plane.move(-rows * self.pitch)
        asm.release(image)

    def _accumulate(
        self, asm: Routine, rows: int, columns: int, unroll: int, plane: Pointer, weights: Pointer
    ) -> dict[tuple[int, int], Value]:
        bias = asm.next_word(weights)
        totals: dict[tuple[int, int], Value] = {}
        work, step = self._work(columns), 2 * self.taps * self.x.dilation

        def piece() -> None:
            for uses in work:
                word = asm.next_word(weights)
                needed = sorted({use.pair for reads in uses.values() for use in reads})
                pairs = {pair: asm.op("SXTB16", word, 8 * pair) for pair in needed}
                for row, (offset, reads) in product(range(rows), uses.items()):
                    pixels = asm.load("LDR", plane, row * self.y.stride * self.pitch + offset)
                    for column, pair, halves in reads:
                        total = totals.get((row, column))
                        operands = pixels, pairs[pair], total or bias
                        name = "SMLA" if halves else "SMLAD"
                        totals[row, column] = asm.op(name, *operands, *halves, into=total)
            plane.move(step)

        def kernel_row(pieces: int) -> None:
            for _ in asm.repeat(pieces):
                piece()
            plane.move(self.y.dilation * self.pitch - self.pieces * step)

        piece()  # starts the sums
        kernel_row(self.pieces - 1)
        for _ in asm.repeat(self.y.kernel - 1, unroll):
            kernel_row(self.pieces)
        plane.move(-self.y.kernel * self.y.dilation * self.pitch)
        return totals

    def _work(self, columns: int) -> list[dict[int, list["Use"]]]:
        """For each word of a piece's weights: what to do with each word of the plane."""
        x = self.x
        work: list[dict[int, list[Use]]] = [{} for _ in self.pairs[::2]]
        for column in range(columns):
            tap = 0
            while tap < self.taps:
                word, half = divmod(column * x.stride + tap * x.dilation, 2)
                both = x.dilation == 1 and not half and tap + 1 < self.taps
                first = tap if both else next(n for n in self.pairs if tap <= n + 1)
                group, pair = divmod(self.pairs.index(first), 2)
                halves = () if both else ("BT"[half], "BT"[tap - first])
                work[group].setdefault(4 * word, []).append(Use(column, pair, halves))
                tap += 1 + both
        return [dict(sorted(uses.items())) for uses in work]


class Use(NamedTuple):
    column: int  # of the output that it adds to
    pair: int  # which of the two in the word of weights
    halves: tuple[str, ...]  # of the pixels and the weights, for one product; empty for both


def _take(asm: Routine, slot: int, step: int) -> Pointer:
    """The pointer in a slot, which moves on to the next channel."""
    pointer = asm.pointer(asm.restore(slot))
    pointer.move(step)
    asm.settle(pointer)
    asm.save(pointer.register, slot)
    pointer.move(-step)
    return pointer


@lru_cache(maxsize=256)
def _best_tile(plane: Plane, calls: int) -> Tile:
    def cost(tile: Tile) -> float:
        return plane.routine(tile).cost(calls)

    width, kernel_rows = plane.x.outputs, plane.y.kernel
    # Each tile of a row must start on a word of the plane.
    shapes = [(1, n) for n in range(1, min(width, _MOST_SUMS + 1)) if n * plane.x.stride % 2 == 0]
    shapes += [(n, width) for n in range(1, min(_MOST_SUMS // width, plane.y.outputs) + 1)]
    tiles = (Tile(*shape, unroll) for shape in shapes for unroll in (1, kernel_rows))
    tile = cheapest(tiles, cost)
    return cheapest((tile._replace(copies=copies) for copies in _COPIES), cost)
