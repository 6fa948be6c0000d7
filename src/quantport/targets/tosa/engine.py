"""Arm's TOSA reference model. It can crash, so it runs in a child process, which builds share."""

from pathlib import Path

import numpy as np

from quantport.engines.process import ChildFailure, shared_worker
from quantport.errors import QuantportError
from quantport.targets.tosa.writer import signless

WORKER = Path(__file__).with_name("worker.py")


def run_reference_model(flatbuffer: bytes, inputs: list[np.ndarray]) -> list[bytes]:
    try:
        return shared_worker(WORKER).ask("run", flatbuffer, list(map(signless, inputs)))
    except ChildFailure as failure:
        lines = [line for line in failure.log.splitlines() if not line.startswith("WARNING")]
        raise QuantportError(
            f"the TOSA reference model stopped with status {failure.status}. The target "
            "'reference' computes the same numbers without it. It printed:\n"
            + "\n".join(lines[-6:])
        ) from None
