"""Runs and measures generated C on an emulated Cortex-M."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantport.engines import toolchain
from quantport.engines.core import Core
from quantport.engines.emulator import Emulator
from quantport.engines.engine import CModule, Engine
from quantport.engines.firmware import STACK, Firmware, link

_PAINT = bytes.fromhex("9be1a7c5")


@dataclass(frozen=True)
class Measurement:
    """One inference. Sizes are in bytes."""

    instructions: int
    cycles: int | None  # None on a core without a timing model
    flash: int  # code and constants, with the library routines that they pull in
    stack: int  # down to the deepest word written
    step_costs: tuple[int, ...]  # they sum to the cycles or, without those, to the instructions
    method: str  # what kind of figure the speed is
    compiler: str  # such as "gcc -O2"


class CoreEngine(Engine):
    machine: Emulator

    def __init__(
        self, module: CModule, core: Core, firmware: Firmware, machine: Emulator, compiler: str
    ) -> None:
        super().__init__(module, machine)
        self.core, self.firmware, self.compiler = core, firmware, compiler

    def measure(self, inputs: Sequence[bytes]) -> Measurement:
        """Measures the next inference, and leaves the model's state as it was."""
        machine = self.machine
        state = machine.read(machine.arena, self.module.arena_size)
        self._load(inputs)
        stack = self._stack_used()
        machine.write(machine.arena, state)
        self._load(inputs)
        entry, *steps = machine.profile(self.module.run_function)
        machine.write(machine.arena, state)

        step_costs = [step.cycles for step in steps]
        if step_costs:
            step_costs[0] += entry.cycles
        instructions, cycles = map(sum, zip(entry, *steps, strict=True))
        return Measurement(
            instructions=instructions,
            cycles=cycles if self.core.timing else None,
            flash=self.firmware.flash,
            stack=stack,
            step_costs=tuple(step_costs),
            method=self.core.method,
            compiler=self.compiler,
        )

    def _stack_used(self) -> int:
        word = len(_PAINT)
        self.machine.write(STACK.start, _PAINT * (len(STACK) // word))
        self.machine.call(self.module.run_function)
        stack = self.machine.read(STACK.start, len(STACK))
        written = (at for at in range(0, len(stack), word) if stack[at : at + word] != _PAINT)
        return len(stack) - next(written, len(stack))


def start_core(
    module: CModule, core: Core, compiler: str | None = None, optimization: str = "-O2"
) -> CoreEngine:
    """Builds a module and starts it on an emulator.

    `compiler` is "gcc", "clang" or "zig"; by default arm-none-eabi-gcc if it is there, else zig.
    `optimization` holds one or more of its flags.
    """
    # Imported here, so that the list of cores loads without the emulators' libraries.
    from quantport.engines.qemu import Qemu
    from quantport.engines.unicorn import Unicorn

    compiler = compiler or toolchain.default_cross_compiler()
    firmware = link(module, core, compiler, optimization)
    machine = (
        Qemu(core, firmware)
        if core.emulator == "qemu"
        else Unicorn(core, firmware, module.arena_size)
    )
    return CoreEngine(module, core, firmware, machine, f"{compiler} {optimization}")
