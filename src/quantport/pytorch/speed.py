"""Keeps the time that `torch.export` and PT2E take in proportion to the model.

Each patch replaces a part of a library for a while, and changes no result. It applies only on the
releases that it was tested with. On any other, the same work is done more slowly.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from quantport.pytorch import compat
from quantport.pytorch.recurrence import LAYERS, Call

TESTED = {"torch": ("2.13.0", "2.14.1"), "torchao": ("0.18.0",)}

# The modules that look up `get_new_attr_name_with_prefix` while PT2E runs.
_NAMING_MODULES = {
    "torch": "torch.ao.quantization.fx.prepare",
    "torchao": "torchao.quantization.pt2e.utils",
}


def is_tested(library: str) -> bool:
    return compat.installed_version(library) in TESTED[library]


@contextmanager
def quick_tracing() -> Iterator[None]:
    """Speeds up any export, and hides the warnings that PyTorch gives about its own internals."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as patches:
        if is_tested("torch"):
            patches.enter_context(_recurrence_by_shape())
            patches.enter_context(_wrapped([compat.metadata_copier()], _reading_signature_once))
        yield


@contextmanager
def quick_naming() -> Iterator[None]:
    """Speeds up PT2E, which counts from zero again to find each observer or scale a free name."""
    counts: dict[str, int] = defaultdict(int)

    def next_free(prefix: str, module: nn.Module) -> str:
        while hasattr(module, name := f"{prefix}{counts[prefix]}"):
            counts[prefix] += 1
        return name

    def namer(prefix: str) -> Callable[[nn.Module], str]:
        return partial(next_free, prefix.replace(".", "_"))

    modules = [module for library, module in _NAMING_MODULES.items() if is_tested(library)]
    places = [(vars(import_module(name)), "get_new_attr_name_with_prefix") for name in modules]
    with _wrapped(places, lambda _: namer):
        yield


@contextmanager
def _wrapped(
    places: Iterable[tuple[dict[Any, Any], Any]], wrap: Callable[[Any], Any]
) -> Iterator[None]:
    """Wraps the function under each key of each table, and puts the originals back."""
    originals = [(table, key, table[key]) for table, key in places]
    try:
        for table, key, function in originals:
            table[key] = wrap(function)
        yield
    finally:
        for table, key, function in originals:
            table[key] = function


def _reading_signature_once(populate: Callable[..., None]) -> Callable[..., None]:
    """PyTorch lists all weights anew for each weight, which takes minutes in a deep model."""

    def quick(metadata: Any, graph_module: Any, signature: Any) -> None:
        listed = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        populate(metadata, graph_module, listed)

    return quick


@contextmanager
def _recurrence_by_shape() -> Iterator[None]:
    """Spares `torch.export` from running every step of a layer only to learn its shapes."""
    with ExitStack() as stack:
        for layer in LAYERS:
            compat.forget_dispatch(layer)
            stack.callback(compat.forget_dispatch, layer)
            stack.enter_context(_wrapped(compat.python_kernels(layer), _skipping_steps))
        yield


def _skipping_steps(steps: Callable[..., Any]) -> Callable[..., Any]:
    """The steps still run on real numbers, and where they are being recorded."""

    @wraps(steps)
    def kernel(*arguments: Any) -> Any:
        only_shapes = compat.is_fake(arguments[0]) and get_proxy_mode() is None
        return _empty_results(*arguments) if only_shapes else steps(*arguments)

    return kernel


def _empty_results(*arguments: Any) -> tuple[Tensor, ...]:
    """Tensors shaped like the results of a layer."""
    call: Call[Tensor] = Call(*arguments)
    x, width = call.input, call.directions * call.states[0].shape[2]
    # PyTorch computes with time first, whatever the input's order.
    order = (1, 0, 2) if call.batch_first else (0, 1, 2)
    sequence = x.new_empty(x.shape[order[0]], x.shape[order[1]], width).permute(order)
    return sequence, *(x.new_empty(state.shape) for state in call.states)
