"""What the emulators have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from quantport.engines.engine import Machine
from quantport.engines.process import deadline
from quantport.errors import QuantportError

TIME_LIMIT = 600.0  # seconds for one call


class RunCost(NamedTuple):
    instructions: int
    cycles: int  # the instructions again, on a core without a timing model


class Emulator(Machine, Protocol):
    def profile(self, function: str) -> list[RunCost]:
        """Calls the run function. Returns the cost before its first step, then of each step."""


def time_limit(function: str, stop: Callable[[], None]) -> AbstractContextManager[None]:
    """Calls `stop` and raises an error if the body takes too long."""
    error = QuantportError(
        f"{function} did not finish within {TIME_LIMIT:g} s on the emulator. "
        "The target `c` runs a model this large at the host's speed."
    )
    return deadline(TIME_LIMIT, stop, error)
