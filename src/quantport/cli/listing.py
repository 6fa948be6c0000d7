"""The subcommands that describe the installation: `targets`, `ops` and `doctor`."""

from argparse import Namespace
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec
from platform import python_version

from quantport.engines import tools_for
from quantport.errors import QuantportError
from quantport.targets import TARGETS, install_command, is_installed
from quantport.targets.cores import CORES

_WIDTH = max(map(len, TARGETS))
_TARGETS = ("c, cortex-*", "tosa, ethos-*", "onnx", "executorch", "cadence")
# For each form that a call can take, what each of these targets does with it.
_FATES = {
    "STATIC": ("yes", "yes", "yes", "yes", "yes"),
    "WEIGHTS": ("weights", "weights", "yes", "yes", "weights"),
    "EITHER": ("yes", "fixed scales", "yes", "yes", "fixed scales"),
    "DYNAMIC": ("in float", "no", "yes", "yes", "no"),
    "FLOAT": ("in float", "no", "yes", "yes", "in float"),
}


def list_targets(_: Namespace) -> None:
    """List the targets."""
    for name, target in TARGETS.items():
        print(f"{name:{_WIDTH}}  {target.summary}")


def list_operators(_: Namespace) -> None:
    """List the quantized operators, and what each target does with them."""
    from quantport.pytorch.ops import OPERATORS

    operators = [OPERATORS[name] for name in sorted(OPERATORS)]
    taken = [(f"`{op.name}`", *_FATES[op.form.name]) for op in operators if not op.reason]
    declined = [(f"`{op.name}`", op.reason) for op in operators if op.reason]
    print(_markdown(("Operator", *_TARGETS), *taken), end="\n\n")
    print(_markdown(("Declined", "Why"), *declined))


def _markdown(header: tuple[str, ...], *rows: tuple[str, ...]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = (header, ["-" * width for width in widths], *rows)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def doctor(_: Namespace) -> None:
    """Say which targets can be built and run here, and what the rest lack."""
    libraries = filter(find_spec, ("torch", "torchao", "numpy"))
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    print(f"{versions}, Python {python_version()}\n")
    print(f"{'Target':{_WIDTH}}  Builds  Runs  With")
    lacking: dict[str, list[str]] = defaultdict(list)
    for name, target in TARGETS.items():
        builds, tools, problem = "yes", "", None
        if target.extra and not is_installed(target.extra):
            builds, problem = "no", f"Install the extra: {install_command(target.extra)}"
        elif target.extra:
            tools = f"the {target.extra!r} extra"
        elif target.is_c:
            try:
                tools = ", ".join(tools_for(CORES.get(name)))
            except QuantportError as error:
                problem = str(error)
        if problem:
            lacking[problem].append(name)
        print(f"{name:{_WIDTH}}  {builds:6}  {'no' if problem else 'yes':4}  {tools}".rstrip())
    for problem, names in lacking.items():
        print(f"\nFor {', '.join(names)}:\n  {problem}")
