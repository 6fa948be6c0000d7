"""The ways in which a calibration sample may be meant as the arguments of `forward`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from quantport.errors import QuantportError
from quantport.formats.samples import Item
from quantport.pytorch.compat import pytree
from quantport.pytorch.samples import as_tensor

_MOST_STARRED = 32  # the most arguments that are passed to `*args`


class Arguments(NamedTuple):
    """The arguments of one call. Each is a tensor, or tuples, lists and dicts of tensors."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in pytree.tree_leaves(tuple(self)) if x is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Arguments":
        """Visits the tensors in the order of `tensors`."""
        return Arguments(*pytree.tree_map_only(Tensor, function, tuple(self)))

    def clone(self) -> "Arguments":
        return self.map(Tensor.clone)


class Signature(NamedTuple):
    names: list[str]
    required: int  # how many of the first names need a value
    positional: int  # how many can be passed without a keyword

    @classmethod
    def of(cls, model: nn.Module) -> "Signature":
        names: list[str] = []
        keywords, required = [], 0
        for parameter in inspect.signature(model.forward).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{parameter.name}_{index}" for index in range(_MOST_STARRED)]
            elif parameter.kind is parameter.KEYWORD_ONLY:
                keywords.append(parameter.name)
            elif parameter.kind is not parameter.VAR_KEYWORD:
                names.append(parameter.name)
                required += parameter.default is parameter.empty
        return cls(names + keywords, max(required, 1), len(names))

    def readings(self, item: Item) -> Iterator[Arguments]:
        """Yields the item with and without its optional inputs, and with and without a batch axis.

        What follows the required inputs may be a label, and not an input at all.
        """

        def tensors(value: Any) -> Any:
            return pytree.tree_map(lambda x: x if x is None else as_tensor(x, item.origin), value)

        values = [tensors(value) for value in item.values[: self.required]]
        with suppress(QuantportError):
            for value in item.values[self.required : len(self.names)]:
                values.append(tensors(value))
        if not any(x.numel() for x in self._bound(values).tensors[:1]):
            raise QuantportError(f"{item.origin} is empty; give at least one sample")
        for count in range(len(values), min(self.required, len(values)) - 1, -1):
            given = self._bound(values[:count])
            if item.stacked and all(x.ndim and len(x) for x in given.tensors):
                yield given.map(lambda x: x[:1])
                yield given.map(lambda x: x[0])
            yield given
            yield given.map(lambda x: x[None])

    def _bound(self, values: Sequence[Any]) -> Arguments:
        """An optional input that is None is left out, so later inputs go by keyword."""
        gaps = [i for i, value in enumerate(values) if value is None and i >= self.required]
        count = min([self.positional, *gaps])
        rest = zip(self.names[count:], values[count:], strict=False)
        return Arguments(tuple(values[:count]), {name: x for name, x in rest if x is not None})
