"""What the emulators have in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Timer
from typing import NamedTuple, Protocol

from quantport.engines.engine import Machine
from quantport.errors import QuantportError

TIME_LIMIT = 600.0  # seconds for one call


class Cost(NamedTuple):
    instructions: int
    cycles: int  # the instructions again, on a core without a timing model


class Emulator(Machine, Protocol):
    def profile(self, function: str) -> list[Cost]:
        """Calls the run function, and returns the cost up to and after each departure from it."""


@contextmanager
def time_limit(function: str, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop` and raises an error if the body takes too long."""
    expired = Event()

    def expire() -> None:
        expired.set()
        stop()

    timer = Timer(TIME_LIMIT, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if expired.is_set():
            raise QuantportError(
                f"{function} did not finish within {TIME_LIMIT:g} s on the emulator. "
                "The target `c` runs a model this large at the host's speed."
            )
