"""The script of the worker that runs Arm's reference model. It imports nothing of quantport."""

import sys

import tosa_reference_model


def run(flatbuffer: bytes, inputs: list[object]) -> list[bytes]:
    """Ends the worker on any failure, which may have left the model in a bad state."""
    try:
        outputs, status = tosa_reference_model.run(flatbuffer, inputs, tosa_level="EIGHTK")
    except Exception as error:
        sys.exit(repr(error))
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        sys.exit(status.name)
    return [output.tobytes() for output in outputs]
