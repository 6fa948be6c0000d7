"""Compile a .pt2 model for a target, quantizing it first if it is float."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from quantport.cli import building
from quantport.cli.terminal import note, working
from quantport.errors import QuantportError
from quantport.targets.libraries import LAYOUTS, require_library


def add_arguments(parser: ArgumentParser) -> None:
    building.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to"
    )
    parser.add_argument("--library", choices=LAYOUTS, help="lay the C files out for a build system")


def run(arguments: Namespace) -> int:
    if arguments.library:
        require_library(arguments.library, arguments.target)
    artifact = building.build(arguments)
    with working(f"Saving to {arguments.output}"):
        artifact.save(arguments.output, library=arguments.library)
    try:
        with working("Measuring size and speed"):
            summary = str(artifact.report())
    except QuantportError as error:
        note(f"The files are saved, but size and speed could not be measured: {error}")
    else:
        print(summary)
    return 0
