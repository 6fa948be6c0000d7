"""Makes `self.buffer = value` an update of state. `torch.export` drops it inside a submodule."""

from typing import Any

import torch
from torch import Tensor, nn

from quantport.errors import QuantportError
from quantport.pytorch.compat import buffers_of
from quantport.pytorch.quantization.calling import Arguments

Place = tuple[str, str]  # a module's path, and the name of one of its buffers


def assigned_buffers(model: nn.Module, example: Arguments) -> list[Place]:
    """Finds the buffers that `forward` assigns to. This calls the model, and may change it."""
    before = dict(model.named_buffers(remove_duplicate=False))
    args, kwargs = example.clone()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model(*args, **kwargs)
    places = []
    for name, old in before.items():
        new = model.get_buffer(name)
        if new is not old:
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise QuantportError(
                    f"forward gives buffer '{name}' another shape or type than {old.dtype}"
                    f"{list(old.shape)}; register it as it is after a call, and keep it so"
                )
            path, _, field = name.rpartition(".")
            places.append((path, field))
    return places


def write_in_place(model: nn.Module, places: list[Place]) -> None:
    """Makes each call work on clones of these buffers, and copy the clones back at its end."""
    owners = [(model.get_submodule(path), name) for path, name in places]
    originals: list[Any] = []

    def lend(*_: Any) -> None:
        originals[:] = [buffers_of(owner)[name] for owner, name in owners]
        for (owner, name), buffer in zip(owners, originals, strict=True):
            buffers_of(owner)[name] = buffer.clone()

    def take_back(*_: Any) -> None:
        for (owner, name), buffer in zip(owners, originals, strict=True):
            buffers_of(owner)[name] = buffer.copy_(buffers_of(owner)[name])

    for owner, _ in owners:  # an assignment goes through this method, which export watches
        vars(owner)["register_buffer"] = _setter(owner)
    model.register_forward_pre_hook(lend)
    model.register_forward_hook(take_back)


def _setter(owner: nn.Module) -> Any:
    def register_buffer(name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        buffers_of(owner)[name] = tensor

    return register_buffer
