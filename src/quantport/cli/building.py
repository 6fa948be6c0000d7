"""From a model file to an artifact: the arguments and steps that subcommands share."""

import re
import unicodedata
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import quantport as qp
from quantport.cli.terminal import note, working
from quantport.errors import QuantportError
from quantport.targets import find_target

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.fx import GraphModule


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.pt2", help="a model saved by torch.export.save")
    add("-t", "--target", required=True, help="one of those that `quantport targets` lists")
    add("--name", help="names the files and the C symbols (default: the model file's stem)")
    add("--integer-only", action="store_true", help="refuse a model with float arithmetic left")
    add = parser.add_argument_group("quantizing a float model").add_argument
    add(
        "-c",
        "--calibration",
        type=Path,
        metavar="DATA",
        help="typical inputs: a .npy, .npz or .pt file, or a folder of .npy files",
    )
    add("--scheme", help="a8w8 (default), a16w8, a8w4 or 8da4w")
    add("--group-size", type=int, metavar="N", help="weights to a scale at 8da4w (default: 32)")
    add("--ranges", metavar="METHOD", help="min-max (default), percentile or least-error")
    add(
        "--override",
        type=_override,
        action="append",
        metavar="MODULE=SCHEME",
        help="another scheme for one module; may be repeated",
    )


def build(arguments: Namespace) -> "qp.Artifact":
    find_target(arguments.target)  # before the seconds that PyTorch takes to load
    with working(f"Loading {arguments.model}"):
        from quantport import frontend
        from quantport.cli.programs import examples_of, with_tensor_inputs

        program = frontend.load(arguments.model)
    if not frontend.is_quantized(program):
        module = _quantized(program, arguments)
    else:
        module = program.module(check_guards=False)
        if arguments.calibration or _quantizing_options(arguments):
            note(f"{arguments.model} is already quantized, so the quantizing options are not used")
    with working(f"Compiling for {arguments.target}"):
        return qp.compile(
            with_tensor_inputs(module),
            examples_of(program),
            target=arguments.target,
            name=c_name(arguments.model.stem) if arguments.name is None else arguments.name,
            integer_only=arguments.integer_only,
        )


def c_name(stem: str) -> str:
    """A C identifier that reads like the file name: `my-model v2` gives `my_model_v2`."""
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[A-Za-z0-9]+", plain))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _quantized(program: "ExportedProgram", arguments: Namespace) -> "GraphModule":
    from quantport.cli.programs import examples_of

    options = _quantizing_options(arguments)
    if arguments.calibration is None and arguments.scheme == "8da4w" and not arguments.override:
        with working("Quantizing the weights"):  # it has no ranges to calibrate
            return qp.quantize(program, [examples_of(program)], **options)
    if arguments.calibration is None:
        raise QuantportError(
            f"{arguments.model} is a float model; give typical inputs with --calibration DATA, "
            "so that it can be quantized"
        )
    with working(f"Calibrating on {arguments.calibration}"):
        return qp.quantize(program, arguments.calibration, **options)


def _quantizing_options(arguments: Namespace) -> dict[str, Any]:
    overrides = arguments.override and dict(arguments.override)
    options = {name: getattr(arguments, name) for name in ("scheme", "ranges", "group_size")}
    options["overrides"] = overrides
    return {name: value for name, value in options.items() if value is not None}


def _override(text: str) -> tuple[str, str]:
    module, equals, scheme = text.rpartition("=")
    if not equals:
        raise ArgumentTypeError(f"expected MODULE=SCHEME, such as head=a16w8, not {text!r}")
    return module, scheme
