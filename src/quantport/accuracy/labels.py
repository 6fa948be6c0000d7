"""Counts the right answers of a classifier."""

import math
from collections.abc import Sequence

import numpy as np

from quantport.accuracy.tally import Calls
from quantport.errors import QuantportError


def score(labels: np.ndarray, versions: Sequence[Calls]) -> tuple[int, list[float]]:
    """The number of answers, and the share that each version of the model has right.

    The first output that fits the labels is the one that is judged.
    """
    for index, example in enumerate(versions[0][0]):
        joined = [np.concatenate([np.atleast_1d(y[index]) for y in calls]) for calls in versions]
        batch = len(np.atleast_1d(example))
        # A short last batch was filled up with repeats.
        for count in range(len(joined[0]), len(joined[0]) - batch, -1):
            if shares := _shares(labels, [y[:count] for y in joined]):
                return shares
    shapes = " or ".join(str(y.shape) for y in versions[0][0])
    raise QuantportError(
        f"the {len(labels):,} labels are not the classes of {len(versions[0]):,} results of shape "
        f"{shapes}. Give each sample's class as an integer from 0, or as a one-hot row"
    )


def _shares(labels: np.ndarray, results: Sequence[np.ndarray]) -> tuple[int, list[float]] | None:
    first = results[0]
    if first.dtype.kind != "f":
        answers, classes = list(results), math.inf
    elif first[0].size == 1:  # a probability if it looks like one, and otherwise a logit
        threshold = 0.5 if ((first >= 0) & (first <= 1)).all() else 0
        answers, classes = [y > threshold for y in results], 2
    else:
        axes = [axis for axis in (-1, 1) if first.size == len(labels) * first.shape[axis]]
        if not axes and first.size == len(labels):
            rows = labels.reshape(first.shape)
            if not ((rows.sum(-1) == 1).all() and (rows.max(-1) == 1).all()):
                return None
            labels, axes = rows.argmax(-1).flatten(), [-1]
        if not axes:
            return None
        answers, classes = [y.argmax(axes[0]) for y in results], first.shape[axes[0]]
    are_classes = (labels == labels.round()) & (labels >= 0) & (labels < classes)
    if answers[0].size != len(labels) or not are_classes.all():
        return None
    return len(labels), [float((y.flatten() == labels).mean()) for y in answers]
