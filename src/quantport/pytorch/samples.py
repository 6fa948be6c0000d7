"""Turns the sample data that users hand over, in memory or in files, into input tuples."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantport.errors import QuantportError
from quantport.pytorch.compat import pytree

Inputs = tuple[Tensor, ...]
# An iterable of tensors, arrays, tuples or dicts; one stack of samples; or the path of a file.
Samples = Iterable[Any] | os.PathLike[str]


@dataclass(frozen=True)
class Item:
    """A value for each input, and perhaps labels, as the user gave them. Tensors may be nested."""

    origin: str  # what an error calls it
    values: Sequence[Any]
    stacked: bool = False  # a whole data set, not a batch of a size that the user chose
    labels: Any = None


@dataclass(frozen=True)
class Slot:
    """What one input of a model takes."""

    name: str
    shape: tuple[int | None, ...]  # None where any size will do
    dtype: torch.dtype
    batch_axis: int = 0


def shaped_like(
    samples: Samples, examples: Sequence[Tensor], names: Sequence[str] = (), what: str = "samples"
) -> Iterator[Inputs]:
    """Yields fresh tuples with exactly the shapes, dtypes and layouts of `examples`.

    Samples are regrouped to the examples' batch size; a short last batch is filled by repeating
    its samples. `names` find the inputs in a dict or an .npz file; errors call the data `what`.
    """
    names = names or [f"input_{index}" for index in range(len(examples))]
    slots = [Slot(name, tuple(x.shape), x.dtype) for name, x in zip(names, examples, strict=True)]
    for batch in batches(items(samples, names, what), slots):
        yield tuple(torch.empty_like(x).copy_(y) for x, y in zip(examples, batch, strict=True))


def items(
    samples: Samples, names: Sequence[str], what: str, required: int | None = None
) -> Iterator[Item]:
    """The items of `samples`, for a model that needs the first `required` of the inputs `names`."""
    required = len(names) if required is None else required
    if isinstance(samples, str | os.PathLike):
        path, what = Path(samples), os.fspath(samples)
        if path.is_dir():
            files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() == ".npy"]
            if not files:
                raise QuantportError(f"{path} is empty of .npy files; put one in for each sample")
            yield from (Item(str(file), [_read(file)], stacked=True) for file in files)
            return
        samples = _read(path)
    if _is_whole_set(samples, required):
        yield _item(samples, names, required, what, stacked=True)
        return
    if not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__")):
        raise QuantportError(
            f"{what}: expected an iterable of tensors or tuples, not {type(samples).__name__}"
        )
    index = -1
    for index, sample in enumerate(samples):
        yield _item(sample, names, required, f"{what}, item {index}", stacked=False)
    if index < 0:
        raise _empty(what)


def batches(source: Iterable[Item], slots: Sequence[Slot], limit: int = 32) -> Iterator[Inputs]:
    """Checked input tuples. Where the batch size is free, stacks are cut into `limit` samples."""
    sizes = [slot.shape[slot.batch_axis] if slot.shape else 1 for slot in slots]
    waiting: list[Tensor] = []
    origin, count = "the data", 0

    def restored(rows: Sequence[Tensor]) -> Inputs:
        return tuple(
            x.movedim(0, slot.batch_axis).clone() if slot.shape else x[0].clone()
            for x, slot in zip(rows, slots, strict=True)
        )

    for item in source:
        origin, rows = item.origin, _rows_of(item, slots)
        if not len(rows[0]):
            continue
        count += 1
        if None in sizes:
            step = limit if item.stacked else len(rows[0])
            for start in range(0, len(rows[0]), step):
                parts = zip(rows, sizes, strict=True)
                yield restored([x if size else x[start : start + step] for x, size in parts])
            continue
        if len({len(x) / (size or 1) for x, size in zip(rows, sizes, strict=True)}) > 1:
            counts = " and ".join(str(len(x)) for x in rows)
            raise QuantportError(f"{origin}: the inputs hold {counts} samples; give each as many")
        waiting = [torch.cat(pair) for pair in zip(waiting, rows, strict=True)] if waiting else rows
        while len(waiting[0]) >= (sizes[0] or 1):
            yield restored([x[:size] for x, size in zip(waiting, sizes, strict=True)])
            waiting = [x[size:] for x, size in zip(waiting, sizes, strict=True)]
    if not count:
        raise _empty(origin)
    if waiting and len(waiting[0]):
        yield restored(
            [x[torch.arange(size or 1) % len(x)] for x, size in zip(waiting, sizes, strict=True)]
        )


def as_tensor(value: Any, origin: str) -> Tensor:
    """`value` on the CPU, as float32 if it is a float of any width."""
    if isinstance(value, Tensor):
        if value.is_meta:
            raise QuantportError(f"{origin} is on the meta device; give tensors that hold values")
        value = value.detach().cpu().to_dense()
        return value.float() if value.is_floating_point() else value
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            dtype = np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
            with np.errstate(over="ignore"):
                return torch.from_numpy(np.array(array, dtype, order="C"))
    found = getattr(value, "dtype", type(value).__name__)
    raise QuantportError(f"{origin} holds {found}; expected a tensor or an array of real numbers")


def _empty(origin: str) -> QuantportError:
    return QuantportError(f"{origin} is empty; give at least one sample, ideally a few hundred")


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_labels(value: Any) -> bool:
    """Whether it holds one integer or string for each sample."""
    if isinstance(value, Tensor):
        return value.ndim <= 1 and not value.is_floating_point()
    return not _is_array(value) or (value.ndim <= 1 and value.dtype.kind != "f")


def _is_whole_set(samples: Any, required: int) -> bool:
    """Whether it is one stack of samples for each input, rather than an iterable of items."""
    if isinstance(samples, tuple | list) and samples and all(map(_is_array, samples)):
        labelled = len(samples) == 2 and _is_labels(samples[1]) and not _is_labels(samples[0])
        return required > 1 or labelled
    return _is_array(samples) or isinstance(samples, Mapping)


def _item(sample: Any, names: Sequence[str], required: int, origin: str, stacked: bool) -> Item:
    """Its labels follow the inputs; in a dict they are `labels`, or the only other entry."""
    values = _values(sample, names, required, origin)
    if not isinstance(sample, Mapping):
        return Item(origin, values, stacked, next(iter(values[len(names) :]), None))
    others = [x for x in sample.values() if not any(x is value for value in values)]
    return Item(origin, values, stacked, others[0] if len(others) == 1 else sample.get("labels"))


def _values(sample: Any, names: Sequence[str], required: int, origin: str) -> Sequence[Any]:
    if isinstance(sample, Mapping):
        return _by_name(sample, names, required, origin)
    values = sample if isinstance(sample, tuple | list) else [sample]
    if len(pytree.tree_leaves(list(values))) < required:
        raise QuantportError(
            f"{origin} holds {len(values)} of the model's {required} inputs "
            f"({', '.join(names[:required])}); give a tuple, or an .npz file, with all of them"
        )
    return values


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


def _rows_of(item: Item, slots: Sequence[Slot]) -> list[Tensor]:
    """The item's inputs, checked and converted, each with its samples along the first axis."""
    values = [x for x in pytree.tree_leaves(list(item.values)) if x is not None]
    if len(values) < len(slots):
        raise QuantportError(f"{item.origin} holds too few inputs; the model takes {len(slots)}")
    return [
        _rows(_converted(as_tensor(value, item.origin), slot, item.origin), slot, item.origin)
        for value, slot in zip(values, slots, strict=False)
    ]


def _converted(x: Tensor, slot: Slot, origin: str) -> Tensor:
    if not x.numel():
        return x.to(slot.dtype)
    if x.is_floating_point() and not x.isfinite().all():
        where = x.isfinite().logical_not().nonzero()[0].tolist()
        raise QuantportError(
            f"{origin} holds a non-finite value (NaN or infinity) at index {where}; "
            "remove or repair that sample"
        )
    if slot.dtype.is_floating_point:
        fits = x.is_floating_point()  # integers would most likely need scaling
    else:
        fits = not x.is_complex() and torch.equal(x.to(slot.dtype).double(), x.double())
    if not fits:
        raise QuantportError(
            f"{origin} holds {x.dtype} values, but input '{slot.name}' takes {slot.dtype}; "
            "convert and scale the data as you do for the model"
        )
    return x.to(slot.dtype)


def _rows(x: Tensor, slot: Slot, origin: str) -> Tensor:
    if not x.numel():
        return x.reshape(0)
    shape, axis = slot.shape or (1,), slot.batch_axis
    for stack in (x[None], x, x.unsqueeze(min(axis, x.ndim))[None]):  # a batch, several, a sample
        if stack.ndim == len(shape) + 1 and all(
            size in (None, stack.shape[index + 1]) or index == axis
            for index, size in enumerate(shape)
        ):
            return stack.movedim(axis + 1, 1).flatten(0, 1)
    wanted = ["N" if index == axis else str(size or "any") for index, size in enumerate(shape)]
    raise QuantportError(
        f"{origin} has shape {tuple(x.shape)}, but input '{slot.name}' takes "
        f"({', '.join(wanted)}) for N samples; reshape or transpose the data to that"
    )


def _read(path: Path) -> Any:
    """The contents of a data file. Nothing in it is ever run."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise QuantportError(f"{path} does not exist; check the path")
    if suffix not in (".npy", ".npz", ".pt", ".pth"):
        raise QuantportError(f"{path}: data must be a .npy, .npz or .pt file, or a folder of .npy")
    try:
        if suffix in (".pt", ".pth"):
            return torch.load(path, map_location="cpu", weights_only=True)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except PermissionError as error:
        raise QuantportError(f"{path} cannot be read: {error.strerror}") from error
    except Exception as error:  # the readers raise a dozen kinds on a damaged file
        if isinstance(error, pickle.UnpicklingError) or "pickle" in str(error):
            cause = "holds pickled objects, which are never loaded, or is of another format"
        else:
            cause = "is empty, truncated or of another format"
        raise QuantportError(
            f"{path} {cause}; save plain numbers with numpy.save, numpy.savez or torch.save"
        ) from error
