"""Runs .pte files in a child process, since the runtime's kernels abort on what they dislike."""

import atexit
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np


class RuntimeFailure(Exception):
    """Holds what the runtime logged."""


class Worker:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self.released: list[int] = []  # programs to drop with the next request
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        atexit.register(self.stop)

    @property
    def is_usable(self) -> bool:
        return self.owner == os.getpid() and self._process.poll() is None

    def ask(self, command: str, *args: Any) -> Any:
        with self._lock:
            self._log.seek(0)
            self._log.truncate()
            released = [self.released.pop() for _ in range(len(self.released))]
            try:
                pickle.dump((released, command, args), self._process.stdin)
                self._process.stdin.flush()
                result, error = pickle.load(self._process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                result, error = None, f"the runtime died with status {self._process.wait()}"
            except BaseException:  # an interrupt: the reply would answer the next request
                self.stop()
                raise
            if error is not None:
                self._log.seek(0)
                raise RuntimeFailure(self._log.read().decode(errors="replace") + error)
            return result

    def stop(self) -> None:
        if self.owner == os.getpid():
            self._process.kill()
            with suppress(OSError), self._process, self._log:
                pass  # leaving closes the pipes and waits


_workers: list[Worker] = []


def worker() -> Worker:
    """All programs share one child, which takes seconds to start. A dead one is replaced."""
    if not _workers or not _workers[0].is_usable:
        _workers[:] = [Worker()]
    return _workers[0]


class Method:
    """The `forward` of a .pte, with its own state."""

    _keys = itertools.count()

    def __init__(self, data: bytes) -> None:
        self.worker, self._key = worker(), next(self._keys)
        weakref.finalize(self, self.worker.released.append, self._key)
        self.worker.ask("load", self._key, data)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.worker.ask("run", self._key, list(inputs))
