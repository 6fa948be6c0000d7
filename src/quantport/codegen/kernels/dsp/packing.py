"""The ways to store the weights of two channels, and to read them back as pairs of int16."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from quantport.codegen.kernels.dsp.registers import Value
from quantport.codegen.kernels.dsp.routine import Pointer, Routine

EVEN, ODD = 0, 1
Pairs = Iterator[tuple[int, int, Value]]  # which pair of taps, which channel, and its weights


@dataclass(frozen=True)
class Packing:
    taps: int  # in a unit
    scales: tuple[int, int]  # each channel's weights are read this many bits too far left
    halves: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the even and the odd channels' rows
    read: Callable[[Routine, Pointer], Pairs]  # a unit

    def words(self, weights: np.ndarray) -> np.ndarray:
        """A row for each pair of channels."""
        weights = np.pad(weights.astype(np.int32), ((0, len(weights) % 2), (0, 0)))
        halves = self.halves(weights[EVEN::2], weights[ODD::2])
        return np.ascontiguousarray(halves, "<i2").reshape(len(halves), -1).view("<u4")


def _read_bytes(asm: Routine, stream: Pointer) -> Pairs:
    yield from _widen(asm, asm.next_word(stream), 0)


def _widen(asm: Routine, word: Value, step: int) -> Pairs:
    yield step, ODD, asm.op("SXTB16", word, 8)
    yield step, EVEN, asm.op("SXTB16", word, 0)


def _read_stacked(asm: Routine, stream: Pointer) -> Pairs:
    word = asm.next_word(stream)
    yield 0, ODD, word
    yield 0, EVEN, asm.op("SXTB16", word, 0)


def _read_nibbles(asm: Routine, stream: Pointer) -> Pairs:
    word = asm.next_word(stream)
    yield from _widen(asm, asm.op("HIGH_NIBBLES", word), 0)
    yield from _widen(asm, asm.op("HIGH_NIBBLES", asm.op("LSL", word, 4)), 1)


def _nibbles(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    both = (even % 16 + 256 * (odd % 16)).reshape(len(even), -1, 2, 2)
    return 16 * both[:, :, 0] + both[:, :, 1]


def _read_halves(asm: Routine, stream: Pointer) -> Pairs:
    yield 0, EVEN, asm.next_word(stream)
    yield 0, ODD, asm.next_word(stream)


def _halves(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    return np.stack([rows.reshape(len(rows), -1, 2) for rows in (even, odd)], axis=2)


# A word holds two taps: the even channel's in bytes 0 and 2, the odd one's in bytes 1 and 3.
BYTES = Packing(2, (0, 0), lambda even, odd: even % 256 + 256 * odd, _read_bytes)

# The word is multiplied as it is, which sums 256 * odd + even, and spares an SXTB16 and a register.
# The even channel's sum is taken off at the end. The odd one's must fit 24 bits, and -128 over a
# negative weight would not fit the halfword.
STACKED = Packing(2, (0, 8), lambda even, odd: even + 256 * odd, _read_stacked)

# Two words of BYTES in one. A nibble in the top of its byte keeps its sign.
NIBBLES = Packing(4, (4, 4), _nibbles, _read_nibbles)

# Weights that are int16 already.
HALVES = Packing(2, (0, 0), _halves, _read_halves)
