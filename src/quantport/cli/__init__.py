"""The `quantport` command. PyTorch is imported only once a subcommand needs it."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version

from quantport.cli import compile, doctor, ops, targets, verify
from quantport.errors import QuantportError

# Each has a docstring for --help, `run(arguments) -> exit status`, and any `add_arguments`.
_SUBCOMMANDS = {
    "compile": compile,
    "verify": verify,
    "targets": targets,
    "ops": ops,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    from quantport.pytorch.quiet import quiet_libraries

    arguments = _parser().parse_args(argv)
    try:
        with nullcontext() if arguments.debug else quiet_libraries():
            return _SUBCOMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if arguments.debug:
            raise
        message = str(error)
        if not isinstance(error, QuantportError | OSError):
            message = f"unexpected {type(error).__name__}: {message}; --debug shows where"
        print(f"quantport: error: {message}", file=sys.stderr)
        return 1


class _ShowVersion(argparse.Action):
    """Unlike argparse's own action, this one looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(version("quantport"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quantport", description="Takes PyTorch models to microcontrollers and runtimes."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        if hasattr(module, "add_arguments"):
            module.add_arguments(subparser)
        subparser.add_argument(
            "--debug", action="store_true", help="show tracebacks and the libraries' warnings"
        )
    return parser
