"""Loads a `.pt2` without unpickling anything but tensors."""

import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, constants

from quantport.errors import QuantportError
from quantport.pytorch.compat import blaming_versions, load_pt2
from quantport.pytorch.limits import check_program
from quantport.pytorch.ops import load_operators
from quantport.pytorch.ops.upstream import load_torchao
from quantport.pytorch.quiet import first_line

_MODEL = constants.MODELS_FILENAME_FORMAT.format("model")


@blaming_versions("torch")
def load(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise QuantportError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        _refuse_damage(contents)
        with PT2ArchiveReader(io.BytesIO(contents)) as archive:
            _refuse_code(archive)
            calls = re.findall(r'"torch\.ops\.(\w+)\.([\w.]+)"', archive.read_string(_MODEL))
        load_operators([f"{space}::{name}".removesuffix(".default") for space, name in calls])
        # `torch.export.load` only logs why this failed, and then tries an older, pickled format.
        program = load_pt2(io.BytesIO(contents)).exported_programs["model"]
        check_program(program)
        return program
    except QuantportError:
        raise
    except pickle.UnpicklingError:
        raise QuantportError(
            f"{path} holds pickled objects or compiled code, which could run anything. If you "
            "trust it, open it with torch.export.load and pass the program to quantport.compile."
        ) from None
    except Exception as error:  # a damaged archive fails in any of PyTorch's readers
        cause = first_line(error.__cause__ or error).partition(". ")[0]
        raise QuantportError(
            f"{path} is not a readable .pt2 file ({cause}). Write it with "
            "torch.export.save(torch.export.export(model, inputs), path)."
        ) from error


def _refuse_damage(contents: bytes) -> None:
    """PyTorch's reader ignores the checksums, and would load changed weights without a word."""
    if not zipfile.is_zipfile(io.BytesIO(contents)):
        raise ValueError("it is truncated or of another format")
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        if damaged := archive.testzip():
            raise ValueError(f"its part {damaged!r} is damaged")
        if not any(name.endswith(constants.ARCHIVE_FORMAT_PATH) for name in archive.namelist()):
            raise ValueError("it holds no exported program")


def _refuse_code(archive: PT2ArchiveReader) -> None:
    """PyTorch's loader falls back to plain pickle, so each pickle is first tried safely."""
    names = archive.get_file_names()
    objects = (constants.CUSTOM_OBJ_FILENAME_PREFIX, constants.OPAQUE_OBJ_FILENAME_PREFIX)
    unsafe = (constants.AOTINDUCTOR_DIR, *(constants.CONSTANTS_DIR + kind for kind in objects))
    if any(name.startswith(unsafe) for name in names):
        raise pickle.UnpicklingError
    if _MODEL not in names:
        raise ValueError("it holds no exported program")
    for name in _pickles(archive):
        if record := archive.read_bytes(name):
            if b"torchao" in record:
                load_torchao()  # which declares its tensor subclasses safe
            torch.load(io.BytesIO(record), weights_only=True)


def _pickles(archive: PT2ArchiveReader) -> Iterator[str]:
    for name in archive.get_file_names():
        if name.endswith(".pt"):
            yield name
        elif name.endswith("_config.json"):
            folder = name.rpartition("/")[0]
            payloads = json.loads(archive.read_string(name))["config"].values()
            yield from (f"{folder}/{item['path_name']}" for item in payloads if item["use_pickle"])
