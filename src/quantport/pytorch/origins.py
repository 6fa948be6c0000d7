"""Which float model a quantized module came from, for verification.

The float model is kept outside the module, so that saving or exporting never takes it along.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.export import ExportedProgram

from quantport.pytorch.compat import pytree


@dataclass(frozen=True)
class Snapshot:
    """A program with tensors of its own: an export shares them with a model that may change."""

    program: ExportedProgram
    tensors: dict[str, Any]

    @classmethod
    def of(cls, program: ExportedProgram) -> "Snapshot":
        stored = {**program.state_dict, **program.constants}
        return cls(program, pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), stored))


_ORIGINS: WeakKeyDictionary[nn.Module, Snapshot] = WeakKeyDictionary()


def remember_origin(quantized: nn.Module, program: ExportedProgram) -> None:
    _ORIGINS[quantized] = Snapshot.of(program)


def origin_of(source: object) -> Snapshot | None:
    return _ORIGINS.get(source) if isinstance(source, nn.Module) else None
