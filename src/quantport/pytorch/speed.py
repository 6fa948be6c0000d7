"""Keeps the time that `torch.export` and PT2E take in proportion to the model.

Each patch replaces a part of a library for a while, and changes no result. It applies only on the
releases that it was tested with. On any other, the same work is done more slowly.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial, wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from quantport.pytorch import compat
from quantport.pytorch.recurrence import LAYERS, Call

TESTED = {"torch": ("2.13.0", "2.14.1"), "torchao": ("0.18.0",)}


def is_tested(library: str) -> bool:
    return compat.installed_version(library) in TESTED[library]


@contextmanager
def quick_tracing() -> Iterator[None]:
    """Speeds up any export, and hides the warnings that PyTorch gives about its own internals."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as patches:
        if is_tested("torch"):
            patches.enter_context(_recurrence_by_shape())
            patches.enter_context(_patched(compat.METADATA_COPIER, _reading_signature_once))
            patches.enter_context(_patched(compat.CALL_NAME_TEST, _testing_prefix_first))
            # Each `run_decompositions` would list the dispatcher's operators for each namespace.
            patches.enter_context(_patched(compat.OPERATOR_LISTER, cache))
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

    with ExitStack() as patches:
        for library, place in ("torch", compat.OBSERVER_NAMER), ("torchao", compat.SCALE_NAMER):
            if is_tested(library):
                patches.enter_context(_patched(place, lambda _: namer))
        yield


def quick_onnx_export() -> AbstractContextManager[None]:
    """Speeds up `torch.onnx.export`, which parses all of ONNX Script's functions for each call."""
    return _patched(compat.ONNX_LIBRARY, _parsing_once) if is_tested("torch") else nullcontext()


@cache
def _parsing_once(library: Any) -> Any:
    return SimpleNamespace(get_torchlib_ops=cache(library.get_torchlib_ops))


def _patched(place: tuple[str, str], wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    module, name = place
    return _wrapped(vars(import_module(module)), name, wrap)


@contextmanager
def _wrapped(table: dict[Any, Any], key: Any, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = table[key]
    table[key] = wrap(original)
    try:
        yield
    finally:
        table[key] = original


def _testing_prefix_first(matches: Callable[[str, str], bool]) -> Callable[[str, str], bool]:
    """`ExportedProgram.module` runs a regular expression for each pair of sibling layers."""
    return lambda name, base: name.startswith(base) and matches(name, base)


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
            for table, key in compat.python_kernels(layer):
                stack.enter_context(_wrapped(table, key, _skipping_steps))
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
