"""Exports a float model, with a free batch size wherever the model allows one."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from quantport.errors import QuantportError
from quantport.pytorch.compat import MODE_DEPENDENT_LAYERS, pytree
from quantport.pytorch.limits import check_as_it_runs
from quantport.pytorch.quantization.assignments import Place, assigned_buffers, write_in_place
from quantport.pytorch.quantization.calling import Arguments, Signature
from quantport.pytorch.quantization.exported import EVAL_FIRST, slots_of
from quantport.pytorch.quiet import first_line
from quantport.pytorch.samples import Item
from quantport.pytorch.speed import quick_tracing

_MOST_GUESSES = 32


def export(model: nn.Module, first: Item) -> ExportedProgram:
    """Exports a copy of `model`, for inputs like the calibration's first item."""
    example, expected = _example(model, first)
    _require_eval(model, example, expected)
    _require_state_in_buffers(model, example, expected)
    assigned = assigned_buffers(_copy(model), example)
    if axes := _batch_axes(model, example):
        # Whatever stops this, a fixed batch size may still export.
        with suppress(Exception), quick_tracing():
            program = _export(model, _doubled(example, axes), axes, assigned)
            # Tracing takes the batch to be above 1, and may have fixed it after all.
            free = any(None in slot.shape for slot in slots_of(program))
            if free and _same(_run(program.module(check_guards=False), example), expected):
                return program
    try:
        return _export(model, example, [None] * len(example.tensors), assigned)
    except Exception as error:
        raise QuantportError(
            f"torch.export cannot capture {type(model).__name__}: {_cause(error)}; "
            "make torch.export.export(model, inputs) work first"
        ) from error


def _require_eval(model: nn.Module, example: Arguments, expected: Any) -> None:
    training = [(name, each) for name, each in model.named_modules() if each.training]
    if not training:
        return
    with suppress(Exception):  # batch norm cannot train on a single sample
        if _same(_run(_copy(model, training=True), example), expected):
            return
    culprits = (
        f"layer '{name}'" for name, each in training if isinstance(each, MODE_DEPENDENT_LAYERS)
    )
    raise QuantportError(f"{next(culprits, 'the model')} is in training mode, {EVAL_FIRST}")


def _require_state_in_buffers(model: nn.Module, example: Arguments, expected: Any) -> None:
    """Refuses state outside buffers, which exporting would silently freeze."""
    twin = _copy(model)
    _run(twin, example)
    if not _same(_run(twin, example), expected):
        raise QuantportError(
            f"{type(model).__name__} keeps state between calls outside its buffers; give the state "
            "its first value with register_buffer, or pass it in and out of forward"
        )


def _example(model: nn.Module, first: Item) -> tuple[Arguments, Any]:
    """The first reading of the item that the model accepts, and what the model returns for it."""
    errors = []
    for example in Signature.of(model).readings(first):
        try:
            # The size check gets a run of its own, since its hooks change how some layers compute.
            _run(check_as_it_runs(_copy(model)), example)
            return example, _run(_copy(model), example)
        except QuantportError:
            raise
        except Exception as error:
            errors.append(error)
    arrays = [x for x in pytree.tree_leaves(first.values) if hasattr(x, "shape")]
    shapes = ", ".join(f"{x.dtype} of shape {tuple(x.shape)}" for x in arrays)
    raise QuantportError(
        f"the model does not accept {first.origin} ({shapes}): {_cause(errors[0])}; "
        "give samples that a float32 model on the CPU can be called with"
    ) from errors[0]


def _batch_axes(model: nn.Module, example: Arguments) -> Sequence[int | None] | None:
    """For each input, the axis along which the model accepts more samples."""
    first, *others = example.tensors
    if not first.ndim:
        return None
    choices = [
        [*(axis for axis, size in enumerate(x.shape) if size == len(first)), None] for x in others
    ]
    for axes in islice(product([0], *choices), _MOST_GUESSES):
        with suppress(Exception):
            _run(_copy(model), _doubled(example, axes))
            return axes
    return None


def _doubled(example: Arguments, axes: Sequence[int | None]) -> Arguments:
    each = iter(axes)
    return example.map(lambda x: x if (axis := next(each)) is None else torch.cat([x, x], axis))


def _export(
    model: nn.Module, example: Arguments, axes: Sequence[int | None], assigned: list[Place]
) -> ExportedProgram:
    twin = _copy(model)
    write_in_place(twin, assigned)
    example = example.clone()
    shapes: Any = torch.export.ShapesCollection()
    for x, axis in zip(example.tensors, axes, strict=True):
        if axis is not None:
            shapes[x] = {axis: Dim.AUTO}
    with torch.no_grad(), quick_tracing():
        return torch.export.export(twin, *example, dynamic_shapes=shapes)


def _copy(model: Any, training: bool = False) -> Any:
    """A copy that can run without changing `model`; in eval mode, unless `training`."""
    kept: dict[int, Any] = {id(x): x for x in model.parameters()}
    for module in model.modules():  # deepcopy refuses computed tensors, such as a pruned weight
        computed = [x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf]
        computed += [x for x in module.buffers(recurse=False) if not x.is_leaf]
        kept.update({id(x): x.detach().clone() for x in computed})
    twin = copy.deepcopy(model, kept)
    for module in twin.modules():
        module.training &= training
    return twin


def _run(model: nn.Module, inputs: Arguments) -> Any:
    """Calls the model, and leaves its buffers, the inputs and the random generator as they were."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return torch.func.functional_call(model, buffers, *inputs.clone())


def _same(actual: Any, expected: Any) -> bool:
    ours, theirs = (
        [x.double() for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        for result in (actual, expected)
    )
    return [x.shape for x in ours] == [x.shape for x in theirs] and all(
        (x - y).nan_to_num().norm() <= 1e-4 * y.nan_to_num().norm()
        for x, y in zip(ours, theirs, strict=True)
    )


def _cause(error: Exception) -> str:
    return first_line(error) or type(error).__name__
