"""`compile`, and the compiled model that it returns."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils import _pytree as pytree

from quantport import report
from quantport.errors import QuantportError
from quantport.frontend import Program, Source, capture
from quantport.libraries import as_library
from quantport.samples import shaped_like
from quantport.targets import find_target
from quantport.targets.conversion import from_device, to_device
from quantport.targets.interface import Build, Request


def compile(
    source: Source,
    example_inputs: Any = None,
    *,
    target: str,
    name: str = "model",
    integer_only: bool = False,
    dynamic_shapes: Any = None,
    **options: Any,
) -> "Artifact":
    """Compiles a quantized module, an `ExportedProgram` or a `.pt2` file for `target`.

    `name` prefixes the files and the C symbols. `integer_only` refuses a model with float
    arithmetic left. `dynamic_shapes` is as in `torch.export`. `options` are the target's own.
    """
    backend = find_target(target)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise QuantportError(
            f"the name {name!r} cannot prefix C symbols. Use a letter, then letters, digits and _."
        )
    if unknown := sorted(options.keys() - backend.options):
        known = ", ".join(backend.options) or "none"
        raise QuantportError(
            f"target {target!r} has no option {unknown[0]!r}. Its options: {known}."
        )
    program = capture(source, example_inputs, dynamic_shapes)
    _detach_state(program)
    build = backend.build(Request(program, target, name, options))
    if integer_only and build.float_layers:
        raise QuantportError(
            f"these layers compute in float: {', '.join(build.float_layers)}. Quantize the model "
            "with quantport.quantize, or compile it without integer_only."
        )
    return Artifact(program, build, name, target)


class Artifact:
    """A model compiled for one target. Calling it runs that target's engine."""

    def __init__(self, program: Program, build: Build, name: str, target: str) -> None:
        self._program, self._build = program, build
        self._report: report.Report | None = None
        self.name, self.target = name, target
        self.inputs, self.outputs = build.inputs, build.outputs

    def __repr__(self) -> str:
        return f"<quantport.Artifact {self.name!r} for {self.target}>"

    def __call__(self, *inputs: Any) -> Any:
        """Takes and returns what the PyTorch model does. State carries over until `reset`."""
        given = pytree.tree_leaves(inputs)
        if len(given) != len(self.inputs):
            names = ", ".join(spec.name for spec in self.inputs)
            raise QuantportError(
                f"the model takes {len(self.inputs)} inputs ({names}), not {len(given)}."
            )
        results = self._build.run(list(map(to_device, given, self.inputs)))
        outputs = map(from_device, results, self.outputs, self._program.output_dtypes)
        return pytree.tree_unflatten(outputs, self._program.exported.call_spec.out_spec)

    def reset(self) -> None:
        """Restores the state that the model had when it was compiled."""
        self._build.reset()

    def verify(self, samples: Any) -> "report.Verification":
        """Compares the target's results with PyTorch's, and finds the first layer that departs.

        The samples run in order from the initial state, and the model is reset afterwards.
        """
        inputs = shaped_like(samples, self._program.examples, [spec.name for spec in self.inputs])
        return report.verify(self._program, self._build, inputs)

    def report(self) -> "report.Report":
        """Flash, RAM, cycles and MACs, in total and by layer. It builds and runs the model once."""
        self._report = self._report or report.summarize(self.name, self.target, self._build)
        return self._report

    def save(self, directory: str | os.PathLike[str], *, library: str | None = None) -> list[Path]:
        """Writes the target's files and the reports, and returns their paths.

        `library` lays C files out for "cmake", "arduino", "platformio" or "zephyr".
        """
        files = self._build.files()
        if library is not None:
            files = as_library(library, files, self.name, self.target)
        try:
            summary = self.report()
        except QuantportError:  # saving needs no compiler or emulator
            summary = report.summarize(self.name, self.target, self._build, measure=False)
        reports = {
            "report.json": summary.to_json().encode(),
            "report.html": summary.to_html().encode(),
        }
        return _write_all(Path(directory), files | reports)


def _detach_state(program: Program) -> None:
    """An export shares its buffers with the user's model, which they may go on running."""
    for name in program.exported.graph_signature.buffers_to_mutate.values():
        for exported in (program.original, program.exported):
            for stored in (exported.state_dict, exported.constants):
                if name in stored:
                    stored[name] = stored[name].clone()


def _write_all(directory: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Writes beside the destination first, so that a failure leaves the folder as it was."""
    paths = [directory / name for name in files]
    try:
        if taken := next((path for path in paths if path.is_dir()), None):
            raise IsADirectoryError(0, f"{taken} is a folder")
        existing = next(
            path for path in (directory, *directory.absolute().parents) if path.exists()
        )
        with tempfile.TemporaryDirectory(prefix=".quantport-", dir=existing) as staging:
            drafts = [Path(staging, str(index)) for index in range(len(files))]
            for draft, contents in zip(drafts, files.values(), strict=True):
                draft.write_bytes(contents)
            for draft, path in zip(drafts, paths, strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
    except OSError as error:
        raise QuantportError(
            f"cannot write to {directory}: {error.strerror}. Choose a writable folder with room."
        ) from error
    return paths
