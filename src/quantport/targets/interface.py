"""What a target is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    import torch

    from quantport.pytorch.capture import Program


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the device sees it; `real = (stored - zero_point) * scale`."""

    name: str
    shape: tuple[int | str, ...]  # a dynamic axis has a name instead of a size
    dtype: "torch.dtype"
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Request:
    program: "Program"
    target: str
    name: str
    options: Mapping[str, Any] = field(default_factory=dict)  # those particular to the target


@dataclass(frozen=True)
class LayerCost:
    """One step of a build. A figure is None where it is not known."""

    layer: str
    operation: str
    macs: int = 0
    flash: int | None = None  # bytes of constants
    ram: int | None = None  # bytes in use while it runs
    cycles: int | None = None
    instructions: int | None = None


@dataclass(frozen=True)
class Buffer:
    """A part of the arena, which is in use from one step to another."""

    name: str  # of the port, or of the layer that writes it
    kind: Literal["input", "output", "state", "activation", "scratch"]
    offset: int
    size: int
    first: int  # positions in `Costs.layers`
    last: int


@dataclass(frozen=True)
class Costs:
    method: str  # how the figures were got, and what kind of figure they are
    layers: Sequence[LayerCost] = ()
    flash: int | None = None
    ram: int | None = None  # the arena
    ram_lower_bound: int | None = None  # no plan for these steps needs less
    stack: int | None = None
    cycles: int | None = None
    instructions: int | None = None
    buffers: Sequence[Buffer] = ()


class Build(ABC):
    """A model compiled for one target. Only running and measuring need the target's engine."""

    request: Request
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    float_layers: Sequence[str] = ()  # those that compute in floating point

    @abstractmethod
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The arrays have the shapes and types of `inputs` and `outputs`."""

    @abstractmethod
    def reset(self) -> None:
        """Restores the state that the model started with."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What `save` writes, by file name."""

    @abstractmethod
    def costs(self, measure: bool) -> Costs:
        """Without `measure`, only what is known with no compiler or emulator.

        Measuring leaves the model's state as it was.
        """
