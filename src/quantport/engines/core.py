"""What quantport knows about a processor core. The table of them is in targets/cores.py."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Core:
    name: str
    instruction_set: str  # which kernels it gets
    summary: str
    flags: tuple[str, ...]  # for GCC and Clang
    zig_flags: tuple[str, ...]
    emulator: Literal["unicorn", "qemu"]
    model: str  # Unicorn's processor or QEMU's board
    timing: str | None  # a key of `timing.MODELS`. Without one, only instructions are counted.
    method: str  # what a speed figure for this core is, in a sentence
