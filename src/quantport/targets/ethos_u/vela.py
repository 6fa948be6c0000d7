"""Runs Vela, in a process of its own, and reads what it writes."""

import csv
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantport.engines import process
from quantport.engines.toolchain import build_folder
from quantport.errors import QuantportError
from quantport.targets.ethos_u.configuration import Configuration
from quantport.targets.tosa.translate import Translation

TENSOR_NAME = re.compile(r"(?<![A-Za-z0-9])t\d+")  # Vela's own tensors extend our names


class VelaBuffer(NamedTuple):
    """An input or output. `region` numbers the base address that `offset` counts from."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int


class Operation(NamedTuple):
    layer: str
    kind: str
    macs: int
    cycles: int
    sram: int


@dataclass(frozen=True)
class Compiled:
    commands: bytes
    weights: bytes
    scratch_size: int  # holds the inputs, the outputs and the feature maps
    fast_scratch_size: int  # a cache in SRAM, if the scratch buffer lies elsewhere
    inputs: Sequence[VelaBuffer]
    outputs: Sequence[VelaBuffer]
    cycles: int
    sram: int
    operations: Sequence[Operation]
    log: bytes


def run_vela(tosa: Translation, configuration: Configuration) -> Compiled:
    """Asks for the raw format: one command stream, so that no operator can fall to the CPU."""
    with build_folder() as folder:
        (folder / "model.tosa").write_bytes(tosa.flatbuffer)
        (folder / "vela.ini").write_text(configuration.ini, encoding="utf-8")
        arguments = [
            f"--accelerator-config={configuration.accelerator}",
            f"--system-config={configuration.system_config}",
            f"--memory-mode={configuration.memory_mode}",
            "--config=vela.ini",
            "--output-format=raw",
            "--output-dir=.",
            "--verbose-performance",
            "model.tosa",
        ]
        vela = [sys.executable, "-X", "utf8", "-m", "ethosu.vela"]
        done = process.run([*vela, *arguments], folder, merged=True)
        log = f"vela {' '.join(arguments)}\n".encode() + done.stdout
        if done.returncode or not (folder / "model_vela.npz").exists():
            raise _failure(tosa, configuration, log, done.returncode)
        return read_results(folder, tosa.layers, log)


def read_results(folder: Path, layers: dict[str, str], log: bytes = b"") -> Compiled:
    (summary,) = _rows(folder, "*_summary_*.csv")
    operations = [
        Operation(
            next((layers.get(name, "") for name in TENSOR_NAME.findall(row["Name"])), ""),
            row["NNG Operator"].lower(),
            *(int(row[column]) for column in ("MAC Count", "Op Cycles", "Staging Usage")),
        )
        for row in _rows(folder, "*_per-layer.csv")
    ]
    with np.load(next(folder.glob("*_vela.npz"))) as raw:

        def buffers(side: str) -> list[VelaBuffer]:
            fields = ("shape", "elem_size", "offset", "region")
            rows = zip(*(raw[f"{side}_{field}"].tolist() for field in fields), strict=True)
            return [VelaBuffer(tuple(shape), *rest) for shape, *rest in rows]

        return Compiled(
            commands=raw["cmd_data"].tobytes(),
            weights=raw["weight_data"].tobytes(),
            scratch_size=int(raw["scratch_size"]),
            fast_scratch_size=int(raw["scratch_fast_size"]),
            inputs=buffers("input"),
            outputs=buffers("output"),
            cycles=int(float(summary["cycles_total"])),
            sram=round(float(summary["sram_memory_used"]) * 1024),
            operations=operations,
            log=log,
        )


def _rows(folder: Path, pattern: str) -> list[dict[str, str]]:
    with next(folder.glob(pattern)).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _failure(
    tosa: Translation, configuration: Configuration, log: bytes, status: int
) -> QuantportError:
    kept = Path(tempfile.mkdtemp(prefix="quantport-vela-"))
    (kept / "vela.log").write_bytes(log)
    (kept / "model.tosa").write_bytes(tosa.flatbuffer)
    (kept / "vela.ini").write_text(configuration.ini, encoding="utf-8")
    lines = log.decode(errors="replace").strip().splitlines()[1:]
    has_message = lines and status >= 0
    cause = lines[-1].strip().rstrip(".") if has_message else f"it ended with status {status}"
    named = dict.fromkeys(tosa.layers.get(name) for name in TENSOR_NAME.findall("\n".join(lines)))
    where = ", ".join(repr(layer) for layer in named if layer)
    return QuantportError(
        f"Vela failed for {configuration.accelerator}{f' at layer {where}' if where else ''}: "
        f"{cause}. Its log and its inputs are in {kept}. Check the configuration against the "
        "accelerator, or compile for another target."
    )
