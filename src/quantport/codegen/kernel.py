"""What a kernel is, and how an instruction set lists its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantport import ir
from quantport.codegen.memory import Overlap
from quantport.codegen.unit import Unit


@dataclass(frozen=True)
class Code:
    """The body of the C function that computes one node.

    It sees `input` (or `input0`, `input1`, ...), `output` (likewise), each of `constants` under
    its key, and `void *scratch`. Each starts on a word, and can be read to the end of its last.
    """

    name: str  # of the kernel, for the function's name and the report
    body: str
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    scratch: int = 0  # bytes
    overlaps: Sequence[Overlap] = ()


# Given the node's operator, the node, and the file in which to define any helper functions.
# It returns None for a node that it does not accept.
Kernel = Callable[[Any, ir.Node, Unit], Code | None]


@dataclass(frozen=True)
class InstructionSet:
    kernels: Mapping[type[ir.Op], Sequence[Kernel]]  # the first that accepts a node computes it
    libraries: Sequence[str] = ()  # files of C helpers; see `Unit`
    base: "InstructionSet | None" = None  # takes the nodes that these kernels leave

    def code(self, node: ir.Node, unit: Unit) -> Code:
        for kernel in self.kernels.get(type(node.op), ()):
            if code := kernel(node.op, node, unit):
                return code
        assert self.base, f"no kernel accepts {node.op}"
        return self.base.code(node, unit)

    @property
    def all_libraries(self) -> list[str]:
        """A later library's helper replaces an earlier one of the same name."""
        return [*(self.base.all_libraries if self.base else ()), *self.libraries]


def names(stem: str, tensors: Sequence[ir.Tensor]) -> list[str]:
    """What a body calls the node's inputs or outputs."""
    return [stem] if len(tensors) == 1 else [f"{stem}{index}" for index in range(len(tensors))]


def may_alias(a: ir.Tensor, b: ir.Tensor) -> bool:
    """Whether a C compiler allows for two such arrays sharing bytes."""
    return a.dtype == b.dtype or 1 in (a.dtype.itemsize, b.dtype.itemsize)
