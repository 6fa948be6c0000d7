"""Builds a function in assembly, and says what it would cost.

Compilers spill the accumulators of a loop that wants all 14 registers, and keep some registers
for themselves at -O0. A routine is the same at every optimization level.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from quantport.codegen.kernels.dsp.registers import (
    REGISTERS,
    Instruction,
    OutOfRegisters,
    Value,
    allocate,
    drop_unused,
    group_loads,
)
from quantport.codegen.unit import Unit

MAX_OFFSET, MAX_SHORT_OFFSET = 4095, 255  # the short one: backward, or with a write-back
CYCLES_PER_BYTE = 0.75  # what code must save in one inference to earn its flash
CACHED_BYTES = 1024  # of a flash accelerator, as on the STM32F4; a longer hot loop would stall
_CALL_CYCLES = 30
_NEAR = 64  # a lead that leaves a loop room for its own offsets

Choice = TypeVar("Choice")


@dataclass(eq=False)
class Pointer:
    """An address that moves for free: `lead` is how far its register has yet to follow."""

    register: Value
    lead: int = 0

    def move(self, distance: int) -> None:
        self.lead += distance


class Routine:
    """`void f(const void *, const void *, void *, uintptr_t)`, on an unlimited set of values."""

    def __init__(self) -> None:
        self.arguments = [Value() for _ in range(4)]
        self._code: list[Instruction] = []
        self._pointers: list[Pointer] = []
        self._slots = self._labels = 0
        self._passes = 1.0

    def emit(self, name: str, *operands: Value | int | str, writes: tuple[Value, ...] = ()) -> None:
        self._code.append(Instruction(name, operands, writes, self._passes))

    def op(self, name: str, *sources: Value | int | str, into: Value | None = None) -> Value:
        result = into or Value()
        self.emit(name, result, *sources, writes=(result,))
        return result

    def constant(self, number: int) -> Value:
        result = self.op("MOVW", number & 0xFFFF)
        if top := number >> 16 & 0xFFFF:
            self.op("MOVT", top, into=result)
        return result

    def add(self, x: Value, number: int) -> None:
        """In place, in as many pieces as the instruction's immediates need."""
        rest = abs(number)
        while rest:
            spare = rest.bit_length() - 8 if rest > MAX_OFFSET else 0
            piece = rest >> spare << spare
            self.op("ADDI" if number > 0 else "SUBI", x, piece, into=x)
            rest -= piece

    def save(self, x: Value, slot: int | None = None) -> int:
        """Keeps a value on the stack, in a new slot unless one is given."""
        if slot is None:
            slot, self._slots = self._slots, self._slots + 1
        self.emit("SAVE", x, slot)
        return slot

    def restore(self, slot: int) -> Value:
        return self.op("RESTORE", slot)

    def pointer(self, register: Value) -> Pointer:
        """One that loops carry from each pass to the next."""
        self._pointers.append(Pointer(register))
        return self._pointers[-1]

    def release(self, pointer: Pointer) -> None:
        self._pointers.remove(pointer)

    def load(self, kind: str, at: Pointer, offset: int = 0) -> Value:
        result, offset = Value(), self._reach(at, offset)
        self.emit("AT", kind, result, at.register, offset, writes=(result,))
        return result

    def store(self, kind: str, x: Value, at: Pointer, offset: int = 0) -> None:
        self.emit("AT", kind, x, at.register, self._reach(at, offset))

    def next_word(self, stream: Pointer) -> Value:
        result = self.load("LDR", stream)
        stream.move(4)
        return result

    def settle(self, pointer: Pointer, lead: int = 0) -> None:
        """Moves the register to `lead` bytes before the pointer; its last access may do that."""
        register, distance, pointer.lead = pointer.register, pointer.lead - lead, lead
        for last in reversed(self._code if 0 < abs(distance) <= MAX_SHORT_OFFSET else ()):
            if last.name == "AT" and last.operands[2:] in ((register, 0), (register, distance)):
                last.name = "PRE" if last.operands[3] else "POST"
                last.operands = (*last.operands[:3], distance)
                last.writes += (register,)
                return
            if last.is_boundary or register in last.operands:
                break
        self.add(register, distance)

    def _reach(self, pointer: Pointer, offset: int) -> int:
        if not -MAX_SHORT_OFFSET <= pointer.lead + offset <= MAX_OFFSET:
            self.settle(pointer, -offset)
        return pointer.lead + offset

    @contextmanager
    def loop(self, count: Value, passes: float, *, in_register: bool = False) -> Iterator[None]:
        """Runs its body `count` times, at least once. `passes` is that number, for the cost."""
        slot = None if in_register else self.save(count)
        for pointer in self._pointers:
            if abs(pointer.lead) > _NEAR:
                self.settle(pointer)
        leads = {pointer: pointer.lead for pointer in self._pointers}
        self._labels += 1
        label = self._labels
        self.emit("LABEL", label)
        start, outer_passes = len(self._code), self._passes
        self._passes *= passes
        yield
        for pointer, lead in leads.items():
            self.settle(pointer, lead)
        end = len(self._code)
        count = count if slot is None else self.restore(slot)
        self.emit("SUBS", count, writes=(count,))
        if slot is not None:
            self.save(count, slot)
            if label == self._labels:  # nothing inside sets flags, so count among the first loads
                self._code[start:] = self._code[end:] + self._code[start:end]
        self.emit("BNE", label)
        self._passes = outer_passes

    def repeat(self, count: int, unroll: int = 1, *, in_register: bool = False) -> Iterator[None]:
        """Iterating over this writes a loop of `unroll` bodies, after those that are left over."""
        passes = count // unroll if count >= 2 * unroll else 0
        yield from [None] * (count - passes * unroll)
        if passes:
            with self.loop(self.constant(passes), passes, in_register=in_register):
                yield from [None] * unroll

    @cached_property
    def _final(self) -> tuple[list[Instruction], dict[Value, str]]:
        code = group_loads(drop_unused(self._code, self.arguments), self.arguments)
        return code, allocate(code, self.arguments)

    def cost(self, calls: float) -> float:
        """Cycles on a Cortex-M4 over so many calls, plus the price of the flash."""
        code, registers = self._final
        cycles, size, hot = float(_CALL_CYCLES), 0, 0
        busiest = max(instruction.passes for instruction in code)
        for before, this in zip([None, *code], code, strict=False):
            cycles += this.passes * _cycles(before, this)
            size += _size(this, registers)
            hot += _size(this, registers) * (this.passes >= busiest / 16)
        stalls = max(hot / CACHED_BYTES - 1, 0)
        return cycles * calls * (1 + stalls) + size * CYCLES_PER_BYTE

    def define(self, unit: Unit, stem: str) -> str:
        code, registers = self._final
        used = [number for number in range(4, 12) if f"r{number}" in registers.values()]
        frame = f"(r{max([5, *used])}, {self._slots})"
        lines = [f"QP_ENTER{frame}"]
        for this in code:
            operands = (registers[x] if isinstance(x, Value) else str(x) for x in this.operands)
            lines.append(f"QP_{this.name}({', '.join(operands)})")
        lines.append(f"QP_LEAVE{frame}")
        return unit.function(stem, "QP_ARGUMENTS", "\n".join(lines), "QP_ROUTINE void")


def cheapest(choices: Iterable[Choice], cost: Callable[[Choice], float]) -> Choice:
    """Of those whose routines fit the registers."""
    costs = {}
    for choice in dict.fromkeys(choices):
        with suppress(OutOfRegisters):
            costs[choice] = cost(choice)
    if not costs:
        raise OutOfRegisters
    return min(costs, key=costs.__getitem__)


def _cycles(before: Instruction | None, this: Instruction) -> int:
    if this.is_load:
        return (
            1 if before and before.is_access and set(before.writes).isdisjoint(this.values) else 2
        )
    return {"LABEL": 0, "BNE": 3}.get(this.name, 1)


def _size(this: Instruction, registers: dict[Value, str]) -> int:
    low = all(registers[x] in REGISTERS[:8] for x in this.values)
    near = this.name == "AT" and this.operands[0] == "LDR" and this.operands[3] in range(128)
    return 2 if low and (near or this.name in ("SAVE", "RESTORE", "SUBS", "MOV")) else 4
