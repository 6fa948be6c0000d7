"""Turns the sample data that users hand over, in memory or in files, into input tuples."""

import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantport.errors import QuantportError

Array = Any  # of the reader's library
Inputs = tuple[Array, ...]
# An iterable of arrays, tuples or dicts; one stack of samples; or the path of a file.
Samples = Iterable[Any] | os.PathLike[str]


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
    """Nothing in a file is ever run."""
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


def _one_of(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


@dataclass(frozen=True)
class Item:
    """A value for each input, and perhaps labels, as the user gave them. Values may be nested."""

    origin: str  # what an error calls it
    values: Sequence[Any]
    stacked: bool = False  # a whole data set, not a batch of a size that the user chose
    labels: Any = None


@dataclass(frozen=True)
class Slot:
    """What one input of a model takes."""

    name: str
    shape: tuple[int | None, ...]  # None where any size will do
    dtype: Any  # of the reader's library
    batch_axis: int = 0


class SampleReader:
    """Reads samples as NumPy arrays. A subclass gives the arrays of another library."""

    xp: Any = np  # the library; only functions that NumPy and PyTorch share are called
    formats: Sequence[DataFormat] = NUMPY_FORMATS
    noun = "a NumPy array"

    def as_array(self, value: Any, origin: str) -> Array:
        """A copy of `value`, as float32 if it is a float of any width."""
        if isinstance(value, np.ndarray | np.generic | int | float):
            array = np.asarray(value)
            if array.dtype.kind in "biuf":
                dtype = np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
                with np.errstate(over="ignore"):
                    return np.array(array, dtype, order="C")
        found = getattr(value, "dtype", type(value).__name__)
        raise QuantportError(f"{origin} holds {found}; expected {self.noun} of real numbers")

    def leaves(self, values: Sequence[Any]) -> list[Any]:
        """One value for each input, for a library whose models take nested ones."""
        return list(values)

    def items(
        self, samples: Samples, names: Sequence[str], what: str, required: int | None = None
    ) -> Iterator[Item]:
        """The items of `samples`, for a model that needs the first `required` of inputs `names`.

        `names` find the inputs in a dict or an .npz file. Errors call the data `what`.
        """
        required = len(names) if required is None else required
        if isinstance(samples, str | os.PathLike):
            path, what = Path(samples), os.fspath(samples)
            if path.is_dir():
                files = [x for x in sorted(path.glob("[!.]*")) if x.suffix.lower() == ".npy"]
                if not files:
                    raise QuantportError(
                        f"{path} is empty of .npy files; put one in for each sample"
                    )
                for file in files:
                    yield Item(str(file), [read_file(file, self.formats)], stacked=True)
                return
            samples = read_file(path, self.formats)
        if _is_whole_set(samples, required):
            yield self._item(samples, names, required, what, stacked=True)
            return
        if not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__")):
            raise QuantportError(
                f"{what}: expected an iterable of tensors or tuples, not {type(samples).__name__}"
            )
        index = -1
        for index, sample in enumerate(samples):
            yield self._item(sample, names, required, f"{what}, item {index}", stacked=False)
        if index < 0:
            raise _empty(what)

    def batches(
        self, source: Iterable[Item], slots: Sequence[Slot], limit: int = 32
    ) -> Iterator[Inputs]:
        """Checked input tuples, regrouped to the batch size of `slots`.

        A short last batch is filled by repeating its samples. Where the batch size is free, stacks
        are cut into `limit` samples.
        """
        xp, sizes = self.xp, [slot.shape[slot.batch_axis] if slot.shape else 1 for slot in slots]
        waiting: list[Array] = []
        origin, is_empty = "the data", True

        def restored(rows: Iterable[Array]) -> Inputs:
            return tuple(
                xp.asarray(xp.moveaxis(x, 0, slot.batch_axis) if slot.shape else x[0], copy=True)
                for x, slot in zip(rows, slots, strict=True)
            )

        for item in source:
            origin, rows = item.origin, self._rows_of(item, slots)
            if not len(rows[0]):
                continue
            is_empty = False
            if None in sizes:
                step = limit if item.stacked else len(rows[0])
                for start in range(0, len(rows[0]), step):
                    parts = zip(rows, sizes, strict=True)
                    yield restored(x if size else x[start : start + step] for x, size in parts)
                continue
            if len({len(x) / (size or 1) for x, size in zip(rows, sizes, strict=True)}) > 1:
                counts = " and ".join(str(len(x)) for x in rows)
                raise QuantportError(
                    f"{origin}: the inputs hold {counts} samples; give each as many"
                )
            waiting = [*map(xp.concatenate, zip(waiting, rows, strict=True))] if waiting else rows
            while len(waiting[0]) >= (sizes[0] or 1):
                yield restored(x[:size] for x, size in zip(waiting, sizes, strict=True))
                waiting = [x[size:] for x, size in zip(waiting, sizes, strict=True)]
        if is_empty:
            raise _empty(origin)
        if waiting and len(waiting[0]):
            parts = zip(waiting, sizes, strict=True)
            yield restored(x[xp.arange(size or 1) % len(x)] for x, size in parts)

    def labels(self, parts: Sequence[Any]) -> np.ndarray | None:
        """All the labels, flat and in order, from those of each item. None if no item has any."""

        def flat(part: Any) -> np.ndarray:
            if isinstance(part, list | tuple):
                return np.concatenate([np.empty(0), *map(flat, part)])
            return np.asarray(self.as_array(part, "a label")).ravel()

        if all(part is None for part in parts):
            return None
        if any(part is None for part in parts):
            raise QuantportError("only some of the samples have labels")
        return flat(parts)

    def converted(self, value: Any, slot: Slot, origin: str) -> Array:
        """`value` in the type of `slot`, which must hold it without loss."""
        xp, x = self.xp, self.as_array(value, origin)
        if not math.prod(x.shape):
            return xp.asarray(x, dtype=slot.dtype)
        if _is_real(x.dtype) and not xp.isfinite(x).all():
            raise QuantportError(
                f"{origin} holds a non-finite value (NaN or infinity) at index "
                f"{xp.argwhere(~xp.isfinite(x))[0].tolist()}; remove or repair that sample"
            )
        # Integers for a float input would most likely need scaling.
        if _is_real(x.dtype) if _is_real(slot.dtype) else "complex" not in str(x.dtype):
            with np.errstate(invalid="ignore"):
                y = xp.asarray(x, dtype=slot.dtype)
            if _is_real(slot.dtype) or np.array_equal(np.asarray(x), np.asarray(y)):
                return y
        raise QuantportError(
            f"{origin} holds {x.dtype} values, but input '{slot.name}' takes {slot.dtype}; "
            "convert and scale the data as you do for the model"
        )

    def _item(
        self, sample: Any, names: Sequence[str], required: int, origin: str, stacked: bool
    ) -> Item:
        """Labels follow the inputs. In a dict they are `labels`, or the only other entry."""
        if isinstance(sample, Mapping):
            named = _by_name(sample, names, required, origin)
            others = [x for x in sample.values() if not any(x is value for value in named)]
            labels = others[0] if len(others) == 1 else sample.get("labels")
            return Item(origin, named, stacked, labels)
        values = sample if isinstance(sample, tuple | list) else [sample]
        if len(self.leaves(values)) < required:
            raise QuantportError(
                f"{origin} holds {len(values)} of the model's {required} inputs "
                f"({', '.join(names[:required])}); give a tuple, or an .npz file, with all of them"
            )
        return Item(origin, values, stacked, next(iter(values[len(names) :]), None))

    def _rows_of(self, item: Item, slots: Sequence[Slot]) -> list[Array]:
        """The item's inputs, checked and converted, each with its samples along the first axis."""
        origin, values = item.origin, [x for x in self.leaves(item.values) if x is not None]
        if len(values) < len(slots):
            raise QuantportError(f"{origin} holds too few inputs; the model takes {len(slots)}")
        pairs = zip(values, slots, strict=False)
        return [self._rows(self.converted(x, slot, origin), slot, origin) for x, slot in pairs]

    def _rows(self, x: Array, slot: Slot, origin: str) -> Array:
        if not math.prod(x.shape):
            return x.reshape(0)
        shape, axis = slot.shape or (1,), slot.batch_axis
        alone = x[(slice(None),) * min(axis, x.ndim) + (None,)]
        for stack in (x[None], x, alone[None]):  # x is a batch, several batches, or one sample
            if stack.ndim == len(shape) + 1 and all(
                size in (None, stack.shape[index + 1]) or index == axis
                for index, size in enumerate(shape)
            ):
                stack = self.xp.moveaxis(stack, axis + 1, 1)
                return stack.reshape(-1, *stack.shape[2:])
        wanted = ["N" if index == axis else str(size or "any") for index, size in enumerate(shape)]
        raise QuantportError(
            f"{origin} has shape {tuple(x.shape)}, but input '{slot.name}' takes "
            f"({', '.join(wanted)}) for N samples; reshape or transpose the data to that"
        )


def _empty(origin: str) -> QuantportError:
    return QuantportError(f"{origin} is empty; give at least one sample, ideally a few hundred")


def _is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def _is_real(dtype: Any) -> bool:
    return dtype.kind == "f" if isinstance(dtype, np.dtype) else dtype.is_floating_point


def _is_labels(value: Any) -> bool:
    """Whether `value` holds one integer or string for each sample."""
    return not _is_array(value) or (value.ndim <= 1 and not _is_real(value.dtype))


def _is_whole_set(samples: Any, required: int) -> bool:
    """Whether `samples` is one stack for each input, rather than an iterable of items."""
    if isinstance(samples, tuple | list) and samples and all(map(_is_array, samples)):
        labelled = len(samples) == 2 and _is_labels(samples[1]) and not _is_labels(samples[0])
        return required > 1 or labelled
    return _is_array(samples) or isinstance(samples, Mapping)


def _by_name(named: Mapping[Any, Any], names: Sequence[str], required: int, origin: str) -> list:
    if not named:
        raise _empty(origin)
    needed = max(required, 1)
    if all(name in named for name in names[:needed]):
        # None stands for an optional input that is left out. Given labels, models return a loss.
        optional = [None if name == "labels" else named.get(name) for name in names[needed:]]
        return [named[name] for name in names[:needed]] + optional
    keys = [key for key, value in named.items() if not _is_labels(value)] or list(named)
    in_order = keys == [f"arr_{index}" for index in range(required)]  # as np.savez names them
    if in_order or (len(keys) == 1 and required <= 1):
        return [named[key] for key in keys]
    raise QuantportError(
        f"{origin} is ambiguous: it holds {', '.join(map(str, named))}; "
        f"name the arrays to use after the model's inputs: {', '.join(names[:needed])}"
    )
