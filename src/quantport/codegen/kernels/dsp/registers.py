"""Gives the values of a routine their registers, and moves its loads together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

REGISTERS = (*(f"r{number}" for number in range(13)), "lr")  # all but sp and pc


class OutOfRegisters(Exception):
    pass


class Value:
    """What one register holds, from the first instruction that names it to the last."""


@dataclass(eq=False)
class Instruction:
    name: str  # of its macro in instructions.c, without the prefix
    operands: tuple[Value | int | str, ...]
    writes: tuple[Value, ...] = ()
    passes: float = 1  # how often it runs in one call

    @property
    def values(self) -> list[Value]:
        return [x for x in self.operands if isinstance(x, Value)]

    @property
    def is_load(self) -> bool:
        return self.name == "RESTORE" or str(self.operands[0]).startswith("LDR")

    @property
    def is_access(self) -> bool:
        return self.name in ("AT", "PRE", "POST", "SAVE", "RESTORE")

    @property
    def is_boundary(self) -> bool:
        return self.name in ("LABEL", "BNE")


def lifetimes(code: Sequence[Instruction], arguments: Sequence[Value]) -> dict[Value, list[int]]:
    """The positions of each value's definition and last use. A loop keeps what it is handed."""
    spans = {x: [-1, -1] for x in arguments}
    labels = {}
    for position, instruction in enumerate(code):
        for x in instruction.values:
            spans.setdefault(x, [position, position])[1] = position
        if instruction.name == "LABEL":
            labels[instruction.operands[0]] = position
        elif instruction.name == "BNE":
            start = labels[instruction.operands[0]]
            for span in spans.values():
                if span[0] < start < span[1]:
                    span[1] = position
    return spans


def drop_unused(code: Sequence[Instruction], arguments: Sequence[Value]) -> list[Instruction]:
    """Without the instructions whose results no other names."""
    mentions = Counter([*arguments, *(x for instruction in code for x in instruction.values)])
    return [this for this in code if not this.writes or any(mentions[x] > 1 for x in this.writes)]


def group_loads(code: Sequence[Instruction], arguments: Sequence[Value]) -> list[Instruction]:
    """Moves each load up to the access before it, if a register is free for that long.

    A load takes two cycles by itself, and one when it follows another load or a store.
    """
    spans = lifetimes(code, arguments)
    changes = [0] * (len(code) + 2)
    for first, last in spans.values():
        changes[first + 1] += 1
        changes[max(last, first + 1) + 1] -= 1  # even a result that nothing reads needs one
    live = list(accumulate(changes))[1:]  # after each instruction
    if max(live) > len(REGISTERS):
        raise OutOfRegisters

    done: list[Instruction] = []
    waiting: list[int] = []  # the positions of the instructions since the last access
    room: int | None = None  # registers free just after that access, if it is in this block
    for position, instruction in enumerate(code):
        if not (instruction.is_access or instruction.is_boundary):
            waiting.append(position)
            continue
        if instruction.is_load and room and all(live[p] < len(REGISTERS) for p in waiting):
            shared = set(instruction.values)
            if not any(shared.intersection(code[p].values) for p in waiting):
                done.append(instruction)
                room -= 1
                for p in waiting:
                    live[p] += 1
                continue
        done += [*(code[p] for p in waiting), instruction]
        waiting, room = [], len(REGISTERS) - live[position] if instruction.is_access else None
    return done + [code[p] for p in waiting]


def allocate(code: Sequence[Instruction], arguments: Sequence[Value]) -> dict[Value, str]:
    """Values that are loaded, or address a load, get r0 to r7 first: those encode in 16 bits."""
    spans = lifetimes(code, arguments)
    loaded = {x for instruction in code if instruction.is_load for x in instruction.values}
    chosen = dict(zip(arguments, REGISTERS, strict=False))
    busy_until = dict.fromkeys(REGISTERS, -1) | {chosen[x]: spans[x][1] for x in arguments}
    for x, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        if x not in chosen:
            free = [register for register in REGISTERS if busy_until[register] <= first]
            if not free:
                raise OutOfRegisters
            chosen[x] = free[0 if x in loaded else -1]
            busy_until[chosen[x]] = last
    return chosen
