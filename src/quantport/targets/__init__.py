"""The targets, by name. A target's module is imported only when it is asked for."""

from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING

from quantport.errors import QuantportError

if TYPE_CHECKING:
    from quantport.targets.interface import Build, Request


@dataclass(frozen=True)
class Target:
    module: str  # under `quantport.targets`; it defines `build(request)`
    summary: str
    options: tuple[str, ...] = ()  # the further keywords that `compile` takes for it

    def build(self, request: "Request") -> "Build":
        return import_module(f"{__name__}.{self.module}").build(request)


TARGETS = {
    "reference": Target("reference", "the integer IR as text, run by NumPy"),
    "c": Target("c", "portable C99, run on this machine"),
    "cortex-m0plus": Target("c", "C for Cortex-M0+, run on Unicorn"),
    "cortex-m4": Target("c", "C with DSP kernels for Cortex-M4, run on Unicorn"),
    "cortex-m7": Target("c", "C with DSP kernels for Cortex-M7, run on Unicorn"),
    "cortex-m33": Target("c", "C with DSP kernels for Cortex-M33, run on Unicorn"),
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        nearest = get_close_matches(str(name).lower(), TARGETS, n=1)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        raise QuantportError(f"unknown target {name!r}. {hint}The targets: {', '.join(TARGETS)}.")
    return TARGETS[name]
