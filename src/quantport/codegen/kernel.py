"""What a kernel is: a function that offers candidates for a node, with no side effect."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantport import ir
from quantport.codegen.cost import Cost, Prices
from quantport.codegen.memory import Overlap
from quantport.codegen.rows import Rows
from quantport.codegen.unit import Unit


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to compute a node.

    `emit` returns the body of a C function for some rows of the output (see rows.py), and defines
    its helpers in the unit. The body sees `input` (or `input0`, `input1`, ...), `output`, each of
    `constants` under its key, and `void *scratch`. Each array starts on a word, and can be read to
    the end of its last word. The constants and the scratch serve any rows.
    """

    kernel: str  # such as "dsp.im2col"
    operation: str  # names the C function, and the step in reports
    code: Cost  # the cycles for all rows, and the flash of the instructions
    emit: Callable[[Unit, Rows], str]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    scratch: int = 0  # bytes
    overlaps: Sequence[Overlap] = ()  # for a call that computes all rows
    weight_at: str = ""  # if `indexed`: C that reads input `k` of output `row` from `weights`

    def cost(self, node: ir.Node) -> Cost:
        """Its RAM is what it needs beyond the larger of the node's output and first input."""
        sizes = node.inputs[0].nbytes, node.output.nbytes
        shared = max((each.shared(*sizes) for each in self.overlaps if not each.input), default=0)
        constants = sum(data.nbytes for data in self.constants.values())
        return self.code + Cost(flash=constants, ram=self.scratch + min(sizes) - shared)


@dataclass(frozen=True)
class Terms:
    """What the plan asks of a kernel.

    With `shared`, other nodes read the same weights. The constant `weights` must then depend on
    the weights alone: not on the shapes, the tile, the biases or the quantization parameters.
    With `indexed`, one of those nodes is a `Gather`, which needs bytes and `weight_at`.
    """

    prices: Prices  # for tuning an inner loop
    shared: bool = False
    indexed: bool = False

    def in_nibbles(self, weights: np.ndarray) -> bool:
        """Whether to store two weights in each byte."""
        fits = weights.dtype.kind == "i" and weights.min() >= -8 and weights.max() <= 7
        return bool(fits and not self.indexed)


# It takes the node's operator, the node and the terms, and offers nothing if it does not apply.
Kernel = Callable[[Any, ir.Node, Terms], Iterable[Candidate]]


@dataclass(frozen=True)
class InstructionSet:
    kernels: Mapping[type[ir.Op], Sequence[Kernel]]  # from the most specialised to the most general
    prices: Prices
    libraries: Sequence[str] = ()  # files of C helpers; see `Unit`
    base: "InstructionSet | None" = None  # takes the nodes that these kernels leave

    def candidates(self, node: ir.Node, terms: Terms) -> list[Candidate]:
        """Those of the first kernel that has any."""
        for kernel in self.kernels.get(type(node.op), ()):
            if offered := list(kernel(node.op, node, terms)):
                return offered
        assert self.base, f"no kernel accepts {node.op}"
        return self.base.candidates(node, terms)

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
