"""The Cortex-M cores: how to compile for each, what emulates it and what its figures mean."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Core:
    name: str
    flags: tuple[str, ...]  # for GCC and Clang
    zig_flags: tuple[str, ...]
    emulator: Literal["unicorn", "qemu"]
    model: str  # Unicorn's processor or QEMU's board
    timing: str | None  # a key of `timing.MODELS`; without one, only instructions are counted
    method: str  # what a speed figure for this core is, in a sentence


def _gnu(cpu: str, *fpu: str) -> tuple[str, ...]:
    return ("-mthumb", f"-mcpu={cpu}", *fpu)


def _zig(cpu: str, abi: str = "eabihf") -> tuple[str, ...]:
    return ("-target", f"thumb-freestanding-{abi}", f"-mcpu={cpu}")


def _estimate(model: str) -> str:
    return (
        f"Cycles are an estimate from a timing model of the {model} with no memory wait states, "
        "not a measurement on silicon."
    )


_HARD = "-mfloat-abi=hard"
_COUNT = "Instructions are counted on QEMU's Cortex-M55; there is no cycle model for Helium."
_M55_FLAGS = _gnu("cortex-m55", _HARD)
_M55_ZIG_FLAGS = _zig("cortex_m55+mve_fp+fp_armv8d16")

CORES = {
    core.name: core
    for core in [
        Core(
            "cortex-m0plus",
            _gnu("cortex-m0plus", "-mfloat-abi=soft"),
            _zig("cortex_m0plus", "eabi"),
            "unicorn",
            "CORTEX_M0",
            "m0plus",
            _estimate("Cortex-M0+"),
        ),
        Core(
            "cortex-m4",
            _gnu("cortex-m4", _HARD, "-mfpu=fpv4-sp-d16"),
            _zig("cortex_m4+vfp4d16sp"),
            "unicorn",
            "CORTEX_M4",
            "m4",
            _estimate("Cortex-M4"),
        ),
        Core(
            "cortex-m7",
            _gnu("cortex-m7", _HARD, "-mfpu=fpv5-sp-d16"),
            _zig("cortex_m7+fp_armv8d16sp"),
            "unicorn",
            "CORTEX_M7",
            "m4",
            _estimate("Cortex-M4") + " The Cortex-M7's dual issue and caches are not modelled.",
        ),
        Core(
            "cortex-m33",
            _gnu("cortex-m33", _HARD, "-mfpu=fpv5-sp-d16"),
            _zig("cortex_m33+dsp+fp_armv8d16sp"),
            "unicorn",
            "CORTEX_M33",
            "m4",
            _estimate("Cortex-M4") + " The Cortex-M33's own pipeline is not modelled.",
        ),
        Core("cortex-m55", _M55_FLAGS, _M55_ZIG_FLAGS, "qemu", "mps3-an547", None, _COUNT),
        # Built as for the M55, whose instructions it shares: QEMU has no M85, nor has GCC 12.2.
        Core("cortex-m85", _M55_FLAGS, _M55_ZIG_FLAGS, "qemu", "mps3-an547", None, _COUNT),
    ]
}
