"""The lowering rule of each PyTorch operator.

A rule takes a `Builder` and the operator's arguments in its schema's order, with a `Value` for
each tensor. It returns a `Value`, or a sequence of them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
REARRANGING: set[Any] = set()  # operators that keep a quantized constant quantized


def rule(*targets: Any, rearranges: bool = False) -> Callable[[Rule], Rule]:
    """A target is one overload of an operator, or the operator with all its overloads."""

    def register(function: Rule) -> Rule:
        for target in targets:
            overloads = getattr(target, "overloads", None)
            for overload in (
                [getattr(target, name) for name in overloads()] if overloads else [target]
            ):
                assert overload not in RULES, f"{overload} has two rules"
                for spelling in _spellings(overload):
                    RULES[spelling] = function
                    if rearranges:
                        REARRANGING.add(spelling)
        return function

    return register


def _spellings(overload: Any) -> list[Any]:
    """A view has a twin that copies, such as `slice_copy`, which Arm's quantizer writes."""
    name, _, variant = overload.__name__.partition(".")
    twin = getattr(getattr(torch.ops.aten, f"{name}_copy", None), variant, None)
    return [overload, twin] if torch.Tag.view_copy in getattr(twin, "tags", ()) else [overload]
