"""Keeps the time that `torch.export` and PT2E take in proportion to the model.

These measures replace private parts of PyTorch while they last, and change no result.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake
from torch.export import _trace, exported_program
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from quantport.pytorch.recurrence import LAYERS, Call


@contextmanager
def quick_tracing() -> Iterator[None]:
    """For any export. It also hides the warnings that PyTorch gives about its own internals."""
    with (
        warnings.catch_warnings(action="ignore"),
        _recurrence_by_shape(),
        _signature_read_once(_trace),
        _signature_read_once(exported_program),
    ):
        yield


@contextmanager
def quick_naming() -> Iterator[None]:
    """For PT2E, which counts from zero again to find each observer or scale a free name."""
    counts: dict[str, int] = defaultdict(int)

    def next_free(prefix: str, module: nn.Module) -> str:
        while hasattr(module, name := f"{prefix}{counts[prefix]}"):
            counts[prefix] += 1
        return name

    def namer(prefix: str) -> Callable[[nn.Module], str]:
        return partial(next_free, prefix.replace(".", "_"))

    name = "get_new_attr_name_with_prefix"
    with (
        patch(f"torch.ao.quantization.fx.prepare.{name}", namer, create=True),
        patch(f"torchao.quantization.pt2e.utils.{name}", namer, create=True),
    ):
        yield


def _signature_read_once(module: Any) -> Any:
    """PyTorch lists all weights anew for each weight, which takes minutes in a deep model."""
    name = "_populate_param_buffer_metadata_to_new_gm"

    def populate(metadata: Any, graph_module: Any, signature: Any) -> None:
        listed = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        original(metadata, graph_module, listed)

    original: Any = getattr(module, name, None)  # a release without it needs no help
    return patch.object(module, name, populate, create=True)


def _empty_results(*arguments: Any) -> tuple[Tensor, ...]:
    """Tensors shaped like the results of a layer."""
    call: Call[Tensor] = Call(*arguments)
    x, width = call.input, call.directions * call.states[0].shape[2]
    # PyTorch computes with time first, whatever the input's order.
    order = (1, 0, 2) if call.batch_first else (0, 1, 2)
    sequence = x.new_empty(x.shape[order[0]], x.shape[order[1]], width).permute(order)
    return sequence, *(x.new_empty(state.shape) for state in call.states)


@contextmanager
def _recurrence_by_shape() -> Iterator[None]:
    """Spares `torch.export` from running every step of a layer only to learn its shapes."""
    places: list[tuple[dict[Any, Any], Any]] = [(decomposition_table, layer) for layer in LAYERS]
    places += [(layer.py_kernels, key) for layer in LAYERS for key in layer.py_kernels]
    before = [table[key] for table, key in places]

    def install(kernels: Iterable[Callable[..., Any]]) -> None:
        for (table, key), kernel in zip(places, kernels, strict=True):
            table[key] = kernel
        for layer in LAYERS:
            layer._dispatch_cache.clear()

    install(map(_shortened, before))
    try:
        yield
    finally:
        install(before)


def _shortened(steps: Callable[..., Any]) -> Callable[..., Any]:
    """The steps still run on real numbers, and where they are being recorded."""

    @wraps(steps)
    def kernel(*arguments: Any) -> Any:
        only_shapes = is_fake(arguments[0]) and get_proxy_mode() is None
        return _empty_results(*arguments) if only_shapes else steps(*arguments)

    return kernel
