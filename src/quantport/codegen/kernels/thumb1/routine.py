"""Builds a function in Thumb-1 assembly, and says what it would cost.

Compilers do not keep sums in the high registers, which only `mov`, `add` and `cmp` can reach.
A routine does, and is the same at every optimization level.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quantport.codegen.unit import Unit

HIGH = ("r12", "lr", "r8", "r9", "r10", "r11")  # the first two are free to use
MAX_IMMEDIATE, MAX_OFFSET = 255, 31  # the offset counts elements
# To earn its flash, a byte of code must save some cycles and a share of its routine's time.
_CYCLES_PER_BYTE, _SHARE_PER_BYTE = 4, 0.01 / 250
_SHORT_BRANCH, _LONG_BRANCH = 124, 1020  # instructions that BNE and B can go back over
_UNROLLINGS = (1, 2, 4, 8)
_CALL_CYCLES = 30
_SIZES = {"LDR": 4, "LDRH": 2, "LDRB": 1, "STRB": 1}
_CYCLES = {"LABEL": 0, "LDM2": 3, "STM2": 3} | dict.fromkeys(
    (*_SIZES, "SAVE", "RESTORE", "LDM", "STM", "LDRSB", "LDRSH", "STRB_AT", "B", "BNE"), 2
)


@dataclass
class Pointer:
    """An address that moves for free: `lead` is how far its register has yet to follow."""

    register: str
    lead: int = 0


class Routine:
    """`void f(const void *r0, const void *r1, void *r2, uintptr_t r3)`.

    Calling it appends an instruction, by the name of its macro in instructions.c.
    """

    def __init__(self) -> None:
        self._code: list[tuple[str, tuple[str | int, ...]]] = []
        self._slots = self._frame = self._labels = self._longest_loop = 0
        self._passes, self._cycles = 1.0, 0.0

    def __call__(self, name: str, *operands: str | int) -> None:
        self._code.append((name, operands))
        self._cycles += self._passes * _CYCLES.get(name, 1)

    def label(self) -> int:
        self._labels += 1
        return self._labels

    def save(self, register: str) -> int:
        """Keeps a low register in a new slot on the stack."""
        self("SAVE", register, self._slots)
        self._slots += 1
        self._frame = max(self._frame, self._slots)
        return self._slots - 1

    def constant(self, register: str, number: int) -> None:
        """Builds it a byte at a time, so that the code needs no pool of literals."""
        number %= 2**32
        left = max(number.bit_length() - 8, 0)
        self("MOVS", register, number >> left)
        while left:
            number %= 1 << left
            step = left - max(number.bit_length() - 8, 0)
            self("LSLS", register, register, step)
            left -= step
            if number:
                self("ADDS", register, number >> left)

    def add(self, register: str, number: int, spare: str) -> None:
        if abs(number) > 2 * MAX_IMMEDIATE:
            self.constant(spare, abs(number))
            self("ADD" if number > 0 else "SUB", register, spare)
            return
        for done in range(0, abs(number), MAX_IMMEDIATE):
            piece = min(abs(number) - done, MAX_IMMEDIATE)
            self("ADDS" if number > 0 else "SUBS", register, piece)

    def settle(self, pointer: Pointer, spare: str, lead: int = 0) -> None:
        """Moves the register to `lead` bytes before the pointer."""
        self.add(pointer.register, pointer.lead - lead, spare)
        pointer.lead = lead

    def reach(self, pointer: Pointer, offset: int, limit: int, spare: str) -> None:
        """Brings the register to at most `limit` bytes before an offset from the pointer."""
        if not 0 <= pointer.lead + offset <= limit:
            self.settle(pointer, spare, -offset)

    def access(self, name: str, register: str, at: Pointer, offset: int, spare: str) -> None:
        """A load or store, at any offset."""
        self.reach(at, offset, MAX_OFFSET * _SIZES[name], spare)
        self(name, register, at.register, at.lead + offset)

    def end(self, register: str, distance: int, spare: str) -> int:
        """A slot that holds the address `distance` bytes after a register's."""
        self.constant(spare, distance)
        self("ADD", spare, register)
        return self.save(spare)

    @contextmanager
    def loop(self, register: str, end: int, passes: float, spare: str) -> Iterator[None]:
        """Repeats until a register equals the slot `end`. `passes` is how often, for the cost."""
        top, start, outer_passes = self.label(), len(self._code), self._passes
        self("LABEL", top)
        self._passes *= passes
        yield
        self("RESTORE", spare, end)
        self("CMP", register, spare)
        self._longest_loop = max(self._longest_loop, len(self._code) - start)
        if len(self._code) - start <= _SHORT_BRANCH:
            self("BNE", top, "b")
        else:
            done = self.label()
            self("BEQ", done, "f")
            self("B", top, "b")
            self("LABEL", done)
        self._passes = outer_passes

    def repeat(
        self, count: int, unroll: int, stream: Pointer, step: int, spare: str, *others: Pointer
    ) -> Iterator[None]:
        """Iterating over this writes `count` bodies, each of which moves `stream` by `step` bytes:
        a loop of `unroll` at a time, and then those left over. They may move `others` too."""
        passes = count // unroll if count >= 2 * unroll else 0
        if passes:
            pointers = stream, *others
            for pointer in pointers:
                self.settle(pointer, spare)
            end = self.end(stream.register, passes * unroll * step, spare)
            with self.loop(stream.register, end, passes, spare):
                yield from [None] * unroll
                for pointer in pointers:
                    self.settle(pointer, spare)
            self._slots = end  # free for the next loop
        yield from [None] * (count - passes * unroll)

    def cost(self, calls: float) -> float:
        """Cycles over so many calls, plus the price of the flash."""
        if self._longest_loop > _LONG_BRANCH:
            return math.inf
        cycles, size = (self._cycles + _CALL_CYCLES) * calls, 2 * len(self._code)
        return cycles + size * (_CYCLES_PER_BYTE + _SHARE_PER_BYTE * cycles)

    def define(self, unit: Unit, stem: str) -> str:
        used = {operand for _, operands in self._code for operand in operands}
        kept = list(enumerate((name for name in HIGH[2:] if name in used), self._frame))
        words = max(self._frame + len(kept), 1)
        lines = [
            f"QP_ENTER({words})",
            *(f"QP_MOV(r4, {name}) QP_SAVE(r4, {slot})" for slot, name in kept),
            *(f"QP_{name}({', '.join(map(str, operands))})" for name, operands in self._code),
            *(f"QP_RESTORE(r4, {slot}) QP_MOV({name}, r4)" for slot, name in kept),
            f"QP_LEAVE({words})",
        ]
        return unit.function(stem, "QP_ARGUMENTS", "\n".join(lines), "QP_ROUTINE void")


def best_unrolled(build: Callable[[int], Routine], calls: float) -> Routine:
    """The routine that costs least over so many calls. `build` is told how far to unroll."""
    return min(map(build, _UNROLLINGS), key=lambda routine: routine.cost(calls))
