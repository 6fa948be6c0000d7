"""Finds the scheme that a user chose for a layer, by module name or type."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from torch import nn
from torch.fx import Graph, Node

from quantport.errors import QuantportError
from quantport.pytorch.quantization.schemes import Scheme, scheme_named

Selector = str | type[nn.Module]


class Overrides:
    def __init__(self, chosen: Mapping[Selector, str]) -> None:
        for key in chosen:
            if not isinstance(key, str | type):
                raise QuantportError(
                    f"an override's key must be a module's name or class, not {type(key).__name__}"
                )
        self._schemes = {key: scheme_named(name) for key, name in chosen.items()}
        self._types = {  # a graph knows a module's class only by its qualified name
            key: set(_class_names(key)) for key in chosen if isinstance(key, type)
        }

    def scheme_of(self, node: Node) -> Scheme | None:
        """The innermost module with an override decides; its name comes before its type."""
        for path, kind in _modules(node):
            for key in (path, *(key for key, names in self._types.items() if kind in names)):
                if key in self._schemes:
                    return self._schemes[key]
        return None

    def check(self, graph: Graph) -> None:
        """Refuses a name that selects nothing, since it is most likely misspelt."""
        paths = {path for node in graph.nodes for path, _ in _modules(node)}
        for key in self._schemes:
            if isinstance(key, str) and key not in paths:
                near = get_close_matches(key, sorted(paths), n=1)
                hint = f"did you mean {near[0]!r}?" if near else "see model.named_modules()"
                raise QuantportError(f"override {key!r} names no module that runs; {hint}")


def _modules(node: Node) -> Iterator[tuple[str, str]]:
    """Paths and classes of the modules around a node, from the innermost out."""
    kinds = dict(node.meta.get("nn_module_stack", {}).values())
    # A ModuleList is never called, so it shows only in the paths of its children.
    parents = [path[:end] for path in kinds for end, mark in enumerate(path) if mark == "."]
    for path in sorted(dict.fromkeys([*kinds, *parents]), key=len, reverse=True):
        yield path, kinds.get(path, "")


def _class_names(kind: type[nn.Module]) -> Iterator[str]:
    yield f"{kind.__module__}.{kind.__qualname__}"
    for subclass in kind.__subclasses__():
        yield from _class_names(subclass)
