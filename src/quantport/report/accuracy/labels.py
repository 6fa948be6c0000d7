"""Finds the labels among the samples, and counts the right answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantport.errors import QuantportError
from quantport.pytorch.samples import as_tensor
from quantport.report.replay import Calls


def labels_in(parts: Sequence[Any]) -> Tensor | None:
    """All the labels, flat and in order, from those of each item. None if no item has any."""
    if all(part is None for part in parts):
        return None
    if any(part is None for part in parts):
        raise QuantportError("only some of the samples have labels")
    return torch.cat([_flat(part) for part in parts])


def score(labels: Tensor, versions: Sequence[Calls]) -> tuple[int, list[float]]:
    """The number of answers, and the share that each version of the model has right.

    The first output that fits the labels is the one that is judged.
    """
    for index, example in enumerate(versions[0][0]):
        joined = [torch.cat([torch.atleast_1d(y[index]) for y in calls]) for calls in versions]
        batch = len(torch.atleast_1d(example))
        # A short last batch was filled up with repeats.
        for count in range(len(joined[0]), len(joined[0]) - batch, -1):
            if shares := _shares(labels, [y[:count] for y in joined]):
                return shares
    shapes = " or ".join(str(tuple(y.shape)) for y in versions[0][0])
    raise QuantportError(
        f"the {len(labels):,} labels are not the classes of {len(versions[0]):,} results of shape "
        f"{shapes}. Give each sample's class as an integer from 0, or as a one-hot row"
    )


def _flat(part: Any) -> Tensor:
    if isinstance(part, list | tuple):
        return torch.cat([_flat(each) for each in part])
    return as_tensor(part, "a label").double().flatten()


def _shares(labels: Tensor, results: Sequence[Tensor]) -> tuple[int, list[float]] | None:
    first = results[0]
    if not first.is_floating_point():
        answers, classes = list(results), torch.inf
    elif first[0].numel() == 1:  # a probability if it looks like one, and otherwise a logit
        threshold = 0.5 if bool(((first >= 0) & (first <= 1)).all()) else 0
        answers, classes = [y > threshold for y in results], 2
    else:
        axes = [axis for axis in (-1, 1) if first.numel() == len(labels) * first.shape[axis]]
        if not axes and first.numel() == len(labels):
            rows = labels.view(first.shape)
            if not ((rows.sum(-1) == 1).all() and (rows.amax(-1) == 1).all()):
                return None
            labels, axes = rows.argmax(-1).flatten(), [-1]
        if not axes:
            return None
        answers, classes = [y.argmax(axes[0]) for y in results], first.shape[axes[0]]
    are_classes = (labels == labels.long()) & (labels >= 0) & (labels < classes)
    if answers[0].numel() != len(labels) or not are_classes.all():
        return None
    return len(labels), [float((y.flatten() == labels).double().mean()) for y in answers]
