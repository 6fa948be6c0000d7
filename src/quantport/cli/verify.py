"""Compare the float model, the quantized one and a target, layer by layer."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from quantport.cli import building
from quantport.cli.terminal import working
from quantport.errors import QuantportError

_MISMATCH = 3  # the exit status; 1 and 2 are errors


def add_arguments(parser: ArgumentParser) -> None:
    building.add_arguments(parser)
    add = parser.add_argument
    add(
        "-s",
        "--samples",
        type=Path,
        metavar="DATA",
        help="inputs to compare on, with labels or without (default: the calibration data)",
    )
    add("--labels", type=Path, metavar="DATA", help="each sample's class, to measure accuracy")
    add(
        "--float-model", type=Path, metavar="FLOAT.pt2", help="what a quantized model was made from"
    )
    add("-o", "--output", type=Path, metavar="DIR", help="also save the build and its reports")


def run(arguments: Namespace) -> int:
    samples = arguments.samples or arguments.calibration
    if samples is None:
        raise QuantportError("there is nothing to compare on; give inputs with --samples DATA")
    artifact = building.build(arguments, samples)
    with working(f"Verifying on {samples}"):
        result = artifact.verify(
            samples, float_model=arguments.float_model, labels=arguments.labels
        )
    print(result)
    if arguments.output:
        with working(f"Saving to {arguments.output}"):
            artifact.save(arguments.output)
    return 0 if result.ok else _MISMATCH
