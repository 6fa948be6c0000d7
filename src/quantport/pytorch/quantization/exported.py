"""Exports a float model, with a free batch size if it allows one, as a module that we may edit."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from quantport.errors import QuantportError
from quantport.formats.samples import Item, Slot
from quantport.pytorch import operators
from quantport.pytorch.compat import MODE_DEPENDENT_LAYERS, buffers_of, pytree
from quantport.pytorch.limits import check_as_it_runs
from quantport.pytorch.nodes import argument, is_float, layer_name, operator_name
from quantport.pytorch.quantization.calling import Arguments, Signature
from quantport.pytorch.quantization.rewrites import simplify
from quantport.pytorch.quiet import first_line
from quantport.pytorch.speed import quick_tracing

_MOST_GUESSES = 32
_EVAL_FIRST = "which changes its results; call model.eval() before exporting or quantizing"


def export(model: nn.Module, first: Item) -> ExportedProgram:
    """Exports a copy of `model`, for inputs like the calibration's first item."""
    example, expected = _example(model, first)
    _require_eval(model, example, expected)
    assigned = _assigned_buffers(model, example, expected)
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
    culprits = (f"layer '{name}'" for name, x in training if isinstance(x, MODE_DEPENDENT_LAYERS))
    raise QuantportError(f"{next(culprits, 'the model')} is in training mode, {_EVAL_FIRST}")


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
    choices = [[*(n for n in range(x.ndim) if x.shape[n] == len(first)), None] for x in others]
    for axes in islice(product([0], *choices), _MOST_GUESSES):
        with suppress(Exception):
            _run(_copy(model), _doubled(example, axes))
            return axes
    return None


def _doubled(example: Arguments, axes: Sequence[int | None]) -> Arguments:
    each = iter(axes)
    return example.map(lambda x: x if (axis := next(each)) is None else torch.cat([x, x], axis))


def _export(
    model: nn.Module, example: Arguments, axes: Sequence[int | None], assigned: list[str]
) -> ExportedProgram:
    twin = _copy(model)
    _write_in_place(twin, assigned)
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
    ours = [x.double() for x in pytree.tree_leaves(actual) if isinstance(x, Tensor)]
    theirs = [x.double() for x in pytree.tree_leaves(expected) if isinstance(x, Tensor)]
    return [x.shape for x in ours] == [x.shape for x in theirs] and all(
        (x - y).nan_to_num().norm() <= 1e-4 * y.nan_to_num().norm()
        for x, y in zip(ours, theirs, strict=True)
    )


def _cause(error: Exception) -> str:
    return first_line(error) or type(error).__name__


def _assigned_buffers(model: nn.Module, example: Arguments, expected: Any) -> list[str]:
    """The buffers that `forward` assigns to. Refuses other state, which exporting would freeze."""
    twin = _copy(model)
    _run(twin, example)
    if not _same(_run(twin, example), expected):
        raise QuantportError(
            f"{type(model).__name__} keeps state between calls outside its buffers; give the state "
            "its first value with register_buffer, or pass it in and out of forward"
        )
    twin = _copy(model)
    before = dict(twin.named_buffers(remove_duplicate=False))
    args, kwargs = example.clone()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        twin(*args, **kwargs)
    for name, old in before.items():
        new = twin.get_buffer(name)
        if new is None or (new is not old and (new.shape, new.dtype) != (old.shape, old.dtype)):
            raise QuantportError(
                f"forward gives buffer '{name}' another shape or type than {old.dtype}"
                f"{list(old.shape)}; register it as it is after a call, and keep it so"
            )
    return [name for name, old in before.items() if twin.get_buffer(name) is not old]


def _write_in_place(model: nn.Module, assigned: list[str]) -> None:
    """Makes `self.buffer = value` an update of state. `torch.export` drops it inside a submodule.

    Each call works on clones of the assigned buffers, and copies the clones back at its end.
    """
    paths = (name.rpartition(".") for name in assigned)
    owners = [(model.get_submodule(path), name) for path, _, name in paths]
    originals: list[Any] = []

    def lend(*_: Any) -> None:
        originals[:] = [buffers_of(owner)[name] for owner, name in owners]
        for (owner, name), buffer in zip(owners, originals, strict=True):
            assign(owner, name, buffer.clone())

    def take_back(*_: Any) -> None:
        for (owner, name), buffer in zip(owners, originals, strict=True):
            assign(owner, name, buffer.copy_(buffers_of(owner)[name]))

    def assign(owner: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        buffers_of(owner)[name] = tensor

    for owner, _ in owners:  # an assignment goes through this method, which export watches
        vars(owner)["register_buffer"] = partial(assign, owner)
    model.register_forward_pre_hook(lend)
    model.register_forward_hook(take_back)


def slots_of(program: ExportedProgram) -> list[Slot]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    slots: list[Slot] = []
    for name in program.graph_signature.user_inputs:
        if isinstance(value := values.get(name), Tensor):
            shape = tuple(None if has_free_symbols(size) else int(size) for size in value.shape)
            # The batch is on the first axis, unless that is fixed, as in the state of an LSTM.
            follows_batch = slots and slots[0].shape[:1] == (None,) and None in shape
            axis = shape.index(None) if follows_batch else 0
            slots.append(Slot(str(name), shape, value.dtype, axis))
    return slots


@quick_tracing()
def float_module(program: ExportedProgram) -> GraphModule:
    """The program as a module with tensors of its own, and no writes through views."""
    _require_float_inference(program)
    module = _own_module(program)
    nested = any(isinstance(child, GraphModule) for child in module.children())
    if simplify(module.graph) or nested:
        module = _own_module(program.run_decompositions({torch.ops.aten.copy.default: _clone}))
    return module


def _clone(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Decomposes `aten.copy` into a clone, which PyTorch keeps.

    PyTorch drops a plain copy, and then fails if two buffers take one value, or each other's.
    """
    return source.to(target.dtype).expand(target.shape).clone()


def _own_module(program: ExportedProgram) -> GraphModule:
    unlifted = program.module(check_guards=False)
    module = GraphModule(unlifted, unlifted.graph)
    copies: dict[int, Any] = {}  # tied weights stay tied
    kinds = module.named_parameters, module.named_buffers  # `state_dict` may omit some buffers
    for name, tensor in [each for named in kinds for each in named(remove_duplicate=False)]:
        owner, _, field = name.rpartition(".")
        setattr(module.get_submodule(owner), field, copy.deepcopy(tensor, copies))
    return module


def _require_float_inference(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        name = operator_name(node)
        if name.startswith("dequantize_"):
            raise QuantportError("the model is already quantized; compile it as it is")
        used = node.op == "placeholder" and node.users
        if used and is_float(node) and node.meta["val"].dtype != torch.float32:
            path = program.graph_signature.inputs_to_parameters.get(node.name, node.name)
            raise QuantportError(f"'{path}' is not float32; call model.float() first")
        rate = argument(node, "p") or argument(node, "dropout")
        drops = (argument(node, "train") and rate) or argument(node, "dropout_p")
        tracks = name not in operators.BATCH_NORMS or argument(node, "running_mean")
        if drops or (argument(node, "training") and tracks):
            raise QuantportError(f"layer '{layer_name(node)}' is in training mode, {_EVAL_FIRST}")
