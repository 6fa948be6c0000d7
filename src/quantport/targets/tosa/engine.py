"""Arm's TOSA reference model. It can crash, so it has a process of its own, which builds share."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from quantport.errors import QuantportError
from quantport.targets.tosa.writer import signless

WORKER = Path(__file__).with_name("worker.py")


class ReferenceModel:
    """Starts its process when first needed, and again after a failure."""

    def __init__(self) -> None:
        self.forget()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.lock = threading.Lock()

    def run(self, flatbuffer: bytes, inputs: list[np.ndarray]) -> list[bytes]:
        with self.lock:
            process = self.process or self._start()
            assert process.stdin and process.stdout
            try:
                pickle.dump((flatbuffer, list(map(signless, inputs))), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                status = process.wait()
                self.log.seek(0)
                lines = self.log.read().decode(errors="replace").splitlines()
                printed = "\n".join([line for line in lines if not line.startswith("WARNING")][-6:])
                self.stop()
                raise QuantportError(
                    f"the TOSA reference model stopped with status {status}. The target "
                    f"'reference' computes the same numbers without it. It printed:\n{printed}"
                ) from None
            except BaseException:  # a late reply must not answer the next call
                self.stop()
                raise

    def _start(self) -> subprocess.Popen[bytes]:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (open as long as the process runs)
        self.process = subprocess.Popen(
            [sys.executable, "-P", WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        return self.process

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(OSError), self.log, process:
                process.kill()


REFERENCE_MODEL = ReferenceModel()
