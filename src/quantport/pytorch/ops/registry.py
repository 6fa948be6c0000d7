"""The table of operators. It holds names only, so it needs none of their libraries."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

NAMESPACES = ("quantized_decomposed", "torchao", "cadence")

# Cadence names the same operator again for each type, and for some shapes, that it tunes.
_SPECIALIZATION = re.compile(r"(_dilated|_depthwise)?_asym\d+[su]\w*$")

Rewrite = TypeVar("Rewrite", bound=Callable[..., Any])


class Form(Enum):
    """What a call becomes, which decides the targets that take it."""

    STATIC = auto()  # integers whose scales are known when compiling
    WEIGHTS = auto()  # the same with many scales, which integer kernels take only for constants
    EITHER = auto()  # STATIC if its scales are constants, else DYNAMIC
    DYNAMIC = auto()  # integers whose scales are computed at run time
    FLOAT = auto()  # float arithmetic, perhaps with integer weights
    DECLINED = auto()


@dataclass(frozen=True)
class Operator:
    """All the overloads of one operator."""

    name: str
    form: Form
    # Takes the schema's arguments in order, and calls only ATen and the canonical operators.
    rewrite: Callable[..., Any] | None = None
    reason: str = ""  # why it is declined


OPERATORS: dict[str, Operator] = {}


def find_operator(name: str) -> Operator | None:
    """`name` is as the dispatcher spells it: `cadence::quantized_linear.per_tensor`."""
    return OPERATORS.get(_SPECIALIZATION.sub("", name.partition(".")[0]))


@dataclass(frozen=True)
class Dialect:
    """Adds the operators of one namespace to `OPERATORS`."""

    namespace: str

    def rewrite(self, form: Form, *names: str) -> Callable[[Rewrite], Rewrite]:
        def enter(function: Rewrite) -> Rewrite:
            self.enter(form, *names, rewrite=function)
            return function

        return enter

    def decline(self, reason: str, *names: str) -> None:
        self.enter(Form.DECLINED, *names, reason=reason)

    def enter(self, form: Form, *names: str, **fields: Any) -> None:
        for name in (f"{self.namespace}::{name}" for name in names):
            OPERATORS[name] = Operator(name, form, **fields)
