"""`compile`, and the compiled model that it returns."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from quantport.errors import QuantportError
from quantport.pytorch.capture import Program, Source, capture, is_quantized, load
from quantport.pytorch.compat import pytree
from quantport.pytorch.conversion import from_device, to_device
from quantport.pytorch.origins import Snapshot, origin_of
from quantport.report import Report, Verification, check_fit, summarize, verify
from quantport.targets import find_target
from quantport.targets.interface import Build, Request
from quantport.targets.libraries import as_library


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
    build = backend.build(Request(program, target, name, options))
    if integer_only and build.float_layers:
        raise QuantportError(
            f"these layers compute in float: {', '.join(build.float_layers)}. Quantize the model "
            "with quantport.quantize, or compile it without integer_only."
        )
    return Artifact(build, origin_of(source))


class Artifact:
    """A model compiled for one target. Calling it runs that target's engine."""

    def __init__(self, build: Build, origin: Snapshot | None) -> None:
        self._program, self._build, self._origin = build.request.program, build, origin
        self._verification: Verification | None = None
        self._report: Report | None = None
        self.name, self.target = build.request.name, build.request.target
        self.inputs, self.outputs = build.inputs, build.outputs

    def __repr__(self) -> str:
        return f"<quantport.Artifact {self.name!r} for {self.target}>"

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """Takes and returns what the PyTorch model does. State carries over until `reset`."""
        given = self._program.flat_inputs(inputs, keywords)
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

    def verify(
        self, samples: Any, *, float_model: Source | None = None, labels: Any = None
    ) -> Verification:
        """Compares the float model, the quantized one and the target, layer by layer.

        The samples run in order from the initial state, and the model is reset afterwards.
        `float_model` is needed only if the source did not come straight from `quantize`, and
        `labels` only if the samples hold none. Later reports include the result.
        """
        origin = self._origin if float_model is None else _float_origin(float_model, self._program)
        self._verification = verify(self._build, samples, origin, labels)
        return self._verification

    def report(self) -> Report:
        """Flash, RAM, cycles and MACs, in total and by layer. It builds and runs the model once."""
        self._report = self._report or summarize(self._build)
        return replace(self._report, verification=self._verification)

    def save(self, directory: str | os.PathLike[str], *, library: str | None = None) -> list[Path]:
        """Writes the target's files and the reports, and returns their paths.

        `library` lays C files out for "cmake", "arduino", "platformio" or "zephyr".
        """
        files = self._build.files()
        if library is not None:
            files = as_library(library, files, self.name, self.target)
        summary = self._known_report()
        reports = {
            "report.json": summary.to_json().encode(),
            "report.html": summary.to_html().encode(),
        }
        return _write_all(Path(directory), files | reports)

    def check_fit(self, *, max_ram: int | None = None, max_flash: int | None = None) -> list[str]:
        """Refuses a build that needs more bytes than these, and names what takes the room.

        Returns a remark for each limit that could be checked only in part.
        """
        return check_fit(self._known_report(), max_ram, max_flash)

    def _known_report(self) -> Report:
        try:
            return self.report()
        except QuantportError:  # there is no compiler or emulator
            known = summarize(self._build, measure=False)
            return replace(known, verification=self._verification)


def _float_origin(model: Source, program: Program) -> Snapshot:
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, ExportedProgram):
        if getattr(model, "training", False) and not isinstance(model, fx.GraphModule):
            raise QuantportError("the float model is in training mode. Call model.eval() first.")
        model = capture(model, program.original.example_inputs[0]).original
    if is_quantized(model):
        raise QuantportError("the float model is quantized. Give the model that it was made from.")
    return Snapshot.of(model)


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
