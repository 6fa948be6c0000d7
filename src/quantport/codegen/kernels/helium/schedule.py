"""Orders instructions so that their beats overlap, and estimates the cycles that they take.

A Cortex-M55 or M85 spends two cycles on a vector instruction, but starts the next one after the
first cycle if that needs another unit: memory, the multiplier or the rest of the arithmetic.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

_REGISTER = re.compile(r"\b(?:[qr]\d+|lr)\b")
_MEMORY = re.compile(r"v?(ldr|str)|vctp")  # a new predicate keeps its place among the accesses
_MULTIPLIES = re.compile(r"v(q?r?d?)(mul|mla)")
_WRITES_PAIR = re.compile(r"ldrd|vmlaldav|umull|sqrshrl|sqshll|vidup")
_LOOKAHEAD = 12
_BRANCH_CYCLES = {"bne": 2, "le": 0, "letp": 0}


@dataclass(eq=False)
class Instruction:
    name: str
    operands: tuple[str, ...] = ()
    passes: int = 1  # how often it runs in one call
    predicated: bool = False

    @property
    def lines(self) -> list[str]:
        name = self.name.replace(".", "t.") if self.predicated else self.name
        return ["vpst"] * self.predicated + [f"{name} {', '.join(self.all_operands)}".strip()]

    @property
    def all_operands(self) -> tuple[str, ...]:
        return self.operands

    @property
    def is_boundary(self) -> bool:
        return self.name.endswith(":") or self.name in (*_BRANCH_CYCLES, "subs", "dlstp.32")

    @cached_property
    def unit(self) -> Literal["scalar", "memory", "multiplier", "arithmetic"]:
        if not self.name.startswith("v"):
            return "scalar"
        if _MEMORY.match(self.name):
            return "memory"
        return "multiplier" if _MULTIPLIES.match(self.name) else "arithmetic"

    @cached_property
    def uses(self) -> set[str]:
        return set(_REGISTER.findall(self.lines[-1]))

    @cached_property
    def writes(self) -> set[str]:
        """Every access writes "memory", which keeps them in order."""
        count = 0 if "str" in self.name else 2 if _WRITES_PAIR.match(self.name) else 1
        written = set(_REGISTER.findall(" ".join(self.operands[:count])))
        return written | {"memory"} if _MEMORY.match(self.name) else written


@dataclass(eq=False)
class Access(Instruction):
    """A load or a store at `base + offset`, after which `base` has moved by `step`."""

    base: str = "sp"
    offset: int = 0
    step: int = 0  # equal to the offset, unless that is zero

    @property
    def all_operands(self) -> tuple[str, ...]:
        address = f"[{self.base}, #{self.offset}]{'!' if self.step else ''}"
        if not self.offset:
            address = f"[{self.base}], #{self.step}" if self.step else f"[{self.base}]"
        return (*self.operands, address)

    @cached_property
    def writes(self) -> set[str]:
        return super().writes | {self.base} if self.step else super().writes

    def reaches(self, offset: int) -> bool:
        """Whether the instruction can encode this offset or step."""
        if self.name.startswith("v"):
            scale = {"b": 1, "h": 2, "w": 4}[self.name[4]]
            return offset % scale == 0 and abs(offset) <= 127 * scale
        if self.name.endswith("d"):
            return offset % 4 == 0 and abs(offset) <= 1020
        return abs(offset) <= 255


def interleaved(code: Sequence[Instruction]) -> list[Instruction]:
    """After each instruction comes the first that may, and that needs another unit."""
    done: list[Instruction] = []
    pending = list(code)
    while pending:
        choice, used, written = 0, set[str](), set[str]()
        for position, this in enumerate(pending[:_LOOKAHEAD]):
            if this.is_boundary:
                break
            free = written.isdisjoint(this.uses | this.writes) and used.isdisjoint(this.writes)
            if free and not (done and _stalls(done[-1], this)):
                choice = position
                break
            used |= this.uses
            written |= this.writes
        done.append(pending.pop(choice))
    return done


def cycles(code: Sequence[Instruction]) -> int:
    total = 0
    for before, this in zip([code[-1], *code], code, strict=False):
        if not this.name.endswith(":"):
            issue = _BRANCH_CYCLES.get(this.name, len(this.lines))
            total += this.passes * (issue + _stalls(before, this))
    return total


def size(code: Sequence[Instruction]) -> int:
    """In bytes, at most."""
    return 4 * sum(len(this.lines) for this in code)


def _stalls(before: Instruction, this: Instruction) -> bool:
    return this.unit == before.unit != "scalar"
