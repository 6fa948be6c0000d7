"""Builds a function in Helium assembly.

GCC 12 spills and reorders Helium intrinsics, and every compiler keeps registers for itself at
-O0. A routine is the same under every compiler and optimization level.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantport.codegen.kernels.helium import schedule
from quantport.codegen.kernels.helium.frame import function_body
from quantport.codegen.kernels.helium.schedule import Access, Instruction
from quantport.codegen.unit import Unit

VECTOR, WORD = 16, 4  # bytes
CYCLES_PER_BYTE = 0.5  # what code must save in one inference to earn its flash
MAX_ARGUMENTS = 8
_CALL_CYCLES = 40
_MAX_ADDEND, _MAX_LOOP_BYTES = 4095, 4094
_SPILL = ("ldr", "str")
# Pointers take these from the end: an access that widens or narrows can only use r0 to r7.
_REGISTERS = ("lr", *(f"r{number}" for number in range(12, -1, -1)))


class TooLarge(Exception):
    """For the registers, or for the reach of a loop."""


@dataclass(eq=False)
class Pointer:
    """An address that moves for free: `lead` is how far its register has yet to follow."""

    register: str
    aligned: bool = False  # whether every whole vector that it reaches starts on a word
    lead: int = 0

    def move(self, distance: int) -> None:
        self.lead += distance


class Routine:
    """A function of up to `MAX_ARGUMENTS` pointers.

    `reserved` registers are the caller's to use. The first is also the routine's `spare`, which it
    overwrites for a constant or a counter that finds no register of its own.
    """

    def __init__(self, arguments: int = 3, reserved: Sequence[str] = ("r12",)) -> None:
        self._start: list[Instruction] = []
        self._code: list[Instruction] = []
        self._passes, self._slots, self._labels = 1, 0, 0
        self._constants: dict[int, str] = {}
        self._vectors = deque(f"q{number}" for number in range(8))
        given = [f"r{number}" for number in range(arguments)]
        self._free = [name for name in _REGISTERS if name not in (*given, *reserved)]
        self.spare = reserved[0]
        self.arguments = [Pointer(name) for name in given]
        self._pointers = list(self.arguments)
        for pointer in self.arguments:
            if pointer.register in reserved:
                arrived, pointer.register = pointer.register, self._free.pop()
                self._start.append(Instruction("mov", (pointer.register, arrived)))

    def emit(self, name: str, *operands: str | int) -> None:
        texts = tuple(x if isinstance(x, str) else f"#{x}" for x in operands)
        self._code.append(Instruction(name, texts, self._passes))

    # Registers

    def register(self) -> str | None:
        """One for good, if any is left. The first is lr, whose loops cost nothing."""
        return self._free.pop(0) if self._free else None

    @property
    def forks_left(self) -> int:
        return len(set(self._free).intersection(_REGISTERS[-8:]))

    def scalar(self, value: int) -> str:
        """A register that holds a constant for the next instruction, or if possible throughout."""
        value %= 2**32
        if value not in self._constants and self._free:
            self._constants[value] = self._free.pop(0)
            self._start += _setting(self._constants[value], value, 1)
        return self._constants.get(value) or self.set(self.spare, value)

    def set(self, register: str, value: int) -> str:
        self._code += _setting(register, value, self._passes)
        return register

    def vector(self) -> str:
        """The one that has been free for longest, which leaves the most room to reorder."""
        if not self._vectors:
            raise TooLarge
        return self._vectors.popleft()

    def release(self, *vectors: str) -> None:
        self._vectors += vectors

    def compute(self, name: str, *operands: str | int) -> str:
        result = self.vector()
        self.emit(name, result, *operands)
        return result

    def splat(self, value: int, bits: int = 32) -> str:
        if bits == 8 or 0 <= value <= 255:
            return self.compute(f"vmov.i{bits}", value & 255)
        return self.compute(f"vdup.{bits}", self.scalar(value))

    # Memory

    def fork(self, pointer: Pointer, offset: int) -> Pointer:
        """A second pointer, `offset` bytes further on."""
        self._pointers.append(Pointer(self._free.pop(), pointer.aligned))
        self._add(self._pointers[-1].register, pointer.register, pointer.lead + offset)
        return self._pointers[-1]

    def predicate(self, lanes: int, bits: int) -> None:
        """Limits predicated accesses to the first lanes. A load leaves zeros in the others."""
        self.emit(f"vctp.{bits}", self.set(self.spare, lanes))

    def load(
        self, at: Pointer, offset: int, dtype: np.dtype, bits: int, *, predicated: bool = False
    ) -> str:
        """Elements of `dtype`, widened to lanes of `bits`."""
        name = _loading(dtype, bits)
        if at.aligned and bits == 8 * dtype.itemsize and not predicated:
            name = "vldrw.u32"  # the same bytes, with a longer reach
        result = self.vector()
        self.access(name, [result], at, offset, predicated=predicated)
        return result

    def broadcast(self, at: Pointer, offset: int, dtype: np.dtype) -> str:
        """One element, in every 32-bit lane."""
        name = "ldr" if dtype.itemsize == WORD else f"ldr{'s' * (dtype.kind == 'i')}{_width(dtype)}"
        self.access(name, [self.spare], at, offset)
        return self.compute("vdup.32", self.spare)

    def gather(
        self, at: Pointer, indices: str, dtype: np.dtype, bits: int, *, predicated: bool = False
    ) -> str:
        operands = (result := self.vector()), self._indexed(at, indices, dtype)
        self._code.append(Instruction(_loading(dtype, bits), operands, self._passes, predicated))
        return result

    def scatter(self, x: str, at: Pointer, indices: str, dtype: np.dtype, predicated: bool) -> None:
        """Of 16-bit lanes. It releases `x`."""
        operands = x, self._indexed(at, indices, dtype)
        self._code.append(
            Instruction(f"vstr{_width(dtype)}.16", operands, self._passes, predicated)
        )
        self.release(x)

    def indices(self, stride: int) -> str:
        """Multiples of `stride` from zero on, in 16-bit lanes."""
        result = self.compute("vidup.u16", self.set(self.spare, 0), 1)
        self.emit("vmul.i16", result, result, self.set(self.spare, stride))
        return result

    def _indexed(self, at: Pointer, indices: str, dtype: np.dtype) -> str:
        self.settle(at)
        scaling = f", uxtw #{dtype.itemsize // 2}" * (dtype.itemsize > 1)
        return f"[{at.register}, {indices}{scaling}]"

    def store(
        self, x: str, at: Pointer, offset: int, dtype: np.dtype, bits: int, predicated: bool = False
    ) -> None:
        """The low end of each lane. It releases `x`."""
        self.access(f"vstr{_width(dtype)}.{bits}", [x], at, offset, predicated=predicated)
        self.release(x)

    def access(
        self, name: str, data: Sequence[str], at: Pointer, offset: int, *, predicated: bool = False
    ) -> None:
        access = Access(name, tuple(data), self._passes, predicated, at.register)
        if not access.reaches(at.lead + offset):
            last = self._recent(at)[-1:]
            if last and access.reaches(at.lead + offset - last[0].offset):
                self.settle(at, at.lead - last[0].offset)
            else:
                self.settle(at, -offset)
        access.offset = at.lead + offset
        self._code.append(access)

    def settle(self, pointer: Pointer, lead: int = 0) -> None:
        """Moves the register to `lead` bytes before the pointer, if it can by a write-back."""
        distance, pointer.lead = pointer.lead - lead, lead
        later: list[Access] = []
        for access in reversed(self._recent(pointer) if distance else ()):
            if access.offset in (0, distance) and access.reaches(distance):
                access.step = distance
                for other in later:
                    other.offset -= distance
                return
            if not access.reaches(access.offset - distance):
                break
            later.append(access)
        self._add(pointer.register, pointer.register, distance)

    def _recent(self, pointer: Pointer) -> list[Access]:
        """Its accesses in this block since its register last moved."""
        found = []
        for this in reversed(self._code):
            if isinstance(this, Access) and this.base == pointer.register:
                if this.step:
                    break
                found.append(this)
            elif this.is_boundary or pointer.register in this.uses:
                break
        return found[::-1]

    def _add(self, result: str, x: str, number: int) -> None:
        """In as many pieces as the instruction's immediates need."""
        rest = abs(number)
        while rest or result != x:
            dropped = rest.bit_length() - 8 if rest > _MAX_ADDEND else 0
            piece = rest >> dropped << dropped
            self.emit("sub" if number < 0 else "add", result, x, piece)
            x, rest = result, rest - piece

    # Loops

    def repeat(self, count: int, counter: str | None, unroll: int = 1) -> Iterator[None]:
        """Iterating over this writes a loop of `unroll` bodies, and then those left over.

        Without a register, the loop counts on the stack.
        """
        passes = count // unroll if count >= 2 * unroll else 0
        if passes:
            register, slot = counter or self.spare, WORD * self._slots
            self.set(register, passes)
            if not counter:
                self._slots += 1
                self._code.append(Access("str", (register,), self._passes, offset=slot))
            start = len(self._code)
            with self._body(passes) as label:
                yield from [None] * unroll
            inside = self._passes * passes
            if counter == "lr" and schedule.size(self._code[start:]) <= _MAX_LOOP_BYTES:
                self._code.append(Instruction("le", ("lr", label), inside))
            else:
                counting = [Instruction("subs", (register, "#1"), inside)]
                if not counter:
                    load, store = (Access(n, (register,), inside, offset=slot) for n in _SPILL)
                    counting = [load, *counting, store]
                self._code += [*counting, Instruction("bne", (label,), inside)]
        yield from [None] * (count - passes * unroll)

    @contextmanager
    def each_word_lane(self, count: int) -> Iterator[None]:
        """A loop on lr over `count` lanes of 32 bits, whose last pass the core cuts short."""
        self.emit("dlstp.32", "lr", self.set("lr", count))
        passes = -(-count // WORD)
        with self._body(passes) as label:
            yield
        if schedule.size(self._code) > _MAX_LOOP_BYTES:
            raise TooLarge
        self._code.append(Instruction("letp", ("lr", label), self._passes * passes))

    @contextmanager
    def _body(self, passes: int) -> Iterator[str]:
        leads = {pointer: pointer.lead for pointer in self._pointers}
        self._labels += 1
        label = self._labels
        self.emit(f"{label}:")
        self._passes *= passes
        yield f"{label}b"
        for pointer, lead in leads.items():
            self.settle(pointer, lead)
        self._passes //= passes

    # The result

    @cached_property
    def _final(self) -> list[Instruction]:
        return schedule.interleaved([*self._start, *self._code])

    @property
    def cycles(self) -> int:
        """Of one call."""
        return _CALL_CYCLES + schedule.cycles(self._final)

    def cost(self, calls: float) -> float:
        """The cycles of so many calls, plus the price of the flash."""
        return self.cycles * calls + schedule.size(self._final) * CYCLES_PER_BYTE

    def define(self, unit: Unit, stem: str) -> str:
        """Returns the function's name."""
        body = function_body(self._final, len(self.arguments), self._slots)
        parameters = ", ".join(f"QP_POINTER(p{n})" for n in range(len(self.arguments)))
        return unit.function(stem, parameters, body, "QP_HELIUM void")


def _setting(register: str, value: int, passes: int) -> list[Instruction]:
    if (inverse := ~value % 2**32) < 256:
        return [Instruction("mvn", (register, f"#{inverse}"), passes)]
    low, high = value & 0xFFFF, value >> 16 & 0xFFFF
    halves = [("movw", low), ("movt", high)] if high else [("movw", low)]
    return [Instruction(name, (register, f"#{half}"), passes) for name, half in halves]


def _loading(dtype: np.dtype, bits: int) -> str:
    widens_sign = dtype.kind == "i" and bits > 8 * dtype.itemsize
    return f"vldr{_width(dtype)}.{'s' if widens_sign else 'u'}{bits}"


def _width(dtype: np.dtype) -> str:
    return {1: "b", 2: "h", 4: "w"}[dtype.itemsize]
