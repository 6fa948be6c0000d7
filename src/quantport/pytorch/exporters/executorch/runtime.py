"""Runs .pte files in a child process, since the runtime's kernels abort on input they reject."""

import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantport.engines.process import Worker, shared_worker

_keys = itertools.count()
_released: list[int] = []  # programs for the worker to drop before it loads the next


def worker() -> Worker:
    """All programs share one worker, since it takes seconds to start."""
    return shared_worker(Path(__file__).with_name("worker.py"))


class Method:
    """The `forward` of a .pte, with its own state. Raises `ChildFailure` with the runtime's log."""

    def __init__(self, data: bytes) -> None:
        self.worker, self._key = worker(), next(_keys)
        weakref.finalize(self, _released.append, self._key)
        released = _released.copy()
        del _released[: len(released)]
        self.worker.ask("load", self._key, data, released)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.worker.ask("run", self._key, list(inputs))
