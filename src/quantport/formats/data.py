"""Reads files of sample data. Nothing in a file is ever run."""

import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantport.errors import QuantportError


class DataFormat(NamedTuple):
    suffixes: tuple[str, ...]  # errors name the first
    writer: str  # the function that users save it with
    load: Callable[[Path], Any]


def _load_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


NUMPY_FORMATS = (
    DataFormat((".npy",), "numpy.save", _load_numpy),
    DataFormat((".npz",), "numpy.savez", _load_numpy),
)


def read_file(path: Path, formats: Sequence[DataFormat]) -> Any:
    if not path.exists():
        raise QuantportError(f"{path} does not exist; check the path")
    found = next((each for each in formats if path.suffix.lower() in each.suffixes), None)
    if found is None:
        suffixes = _one_of([each.suffixes[0] for each in formats])
        raise QuantportError(f"{path}: data must be a {suffixes} file, or a folder of .npy")
    try:
        return found.load(path)
    except PermissionError as error:
        raise QuantportError(f"{path} cannot be read: {error.strerror}") from error
    except Exception as error:  # the readers raise a dozen kinds on a damaged file
        if isinstance(error, pickle.UnpicklingError) or "pickle" in str(error):
            cause = "holds pickled objects, which are never loaded, or is of another format"
        else:
            cause = "is empty, truncated or of another format"
        writers = _one_of([each.writer for each in formats])
        raise QuantportError(f"{path} {cause}; save plain numbers with {writers}") from error


def sample_files(folder: Path) -> list[Path]:
    files = [file for file in sorted(folder.glob("[!.]*")) if file.suffix.lower() == ".npy"]
    if not files:
        raise QuantportError(f"{folder} is empty of .npy files; put one in for each sample")
    return files


def _one_of(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"
