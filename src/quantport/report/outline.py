"""The model's graph under the user's names, with the steps of a build that each layer became."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from quantport import ir


@dataclass(frozen=True)
class Block:
    name: str
    operation: str
    shape: tuple[int, ...] | None  # of its result
    reads: tuple[int, ...]  # positions in the graph
    steps: tuple[int, ...]  # positions in the report's `layers`


def outline(table: Sequence[ir.Layer], steps: Sequence[str]) -> tuple[Block, ...]:
    """`steps` names the layer of each step. A minor layer with no step is left out."""
    known, stepped = {layer.name for layer in table}, dict.fromkeys(steps)
    first_output = len(table) - sum(layer.operation == "output" for layer in table)
    strays = [ir.Layer(name, "", None) for name in stepped if name not in known]
    shown: list[ir.Layer] = []
    sources: list[set[int]] = []  # for each layer, the positions in `shown` that stand for it
    for layer in (*table[:first_output], *strays, *table[first_output:]):
        reads = {position for index in layer.reads for position in sources[index]}
        if layer.is_minor and layer.name not in stepped:
            sources.append(reads)
        else:
            sources.append({len(shown)})
            shown.append(replace(layer, reads=tuple(sorted(reads))))
    pairs = zip(shown, assign(steps, [layer.name for layer in shown]), strict=True)
    return tuple(Block(x.name, x.operation, x.shape, x.reads, own) for x, own in pairs)


def assign(items: Sequence[str], blocks: Sequence[str]) -> Iterator[tuple[int, ...]]:
    """For each block, the items of its name. A module that runs twice gets a run of them each."""
    runs: dict[str, list[list[int]]] = defaultdict(list)
    for name, group in groupby(range(len(items)), items.__getitem__):
        runs[name].append(list(group))
    for name, count in Counter(blocks).items():
        if len(runs[name]) == 1 and len(run := runs[name][0]) >= count:  # it ran back to back
            ends = [len(run) - (count - n) * (len(run) // count) for n in range(1, count + 1)]
            runs[name] = [run[start:end] for start, end in pairwise([0, *ends])]
    last = {name: index for index, name in enumerate(blocks)}
    for index, name in enumerate(blocks):
        count = len(runs[name]) if index == last[name] else 1
        own, runs[name] = runs[name][:count], runs[name][count:]
        yield tuple(item for run in own for item in run)
