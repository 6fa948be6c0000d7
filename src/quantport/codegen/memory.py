"""Places every tensor and scratch buffer of a graph in one arena."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quantport.ir import Graph, Node, Reshape, Tensor

ALIGNMENT = 4  # of every buffer
_RETRIES = 4


class Overlap(NamedTuple):
    """A node's output may share bytes with an input that nothing reads later, provided that it
    starts `low` to `high` bytes after that input. The default is in place."""

    input: int = 0  # its position among the node's inputs
    low: float = 0
    high: float = 0

    def shared(self, input_size: int, output_size: int) -> int:
        """The most bytes that the input and the output can share."""
        start = int(min(max(0, self.low), self.high))
        return max(min(input_size, start + output_size) - max(0, start), 0)


class Needs(NamedTuple):
    scratch: int = 0  # bytes
    overlaps: Sequence[Overlap] = ()


class Span(NamedTuple):
    """A buffer's bytes and its life. Time 0 is before the first node, which runs at time 1."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Arena:
    offsets: dict[Tensor, int]  # constants, and reshapes of them, have none
    scratch: dict[Node, int]  # the offset of each node's scratch
    in_use: dict[Node, int]  # the fewest bytes that the node can run in, with all that is live
    size: int
    lower_bound: int  # no layout for this order of these kernels is smaller
    spans: dict[Tensor | Node, Span]  # a node stands for its scratch


Distances = list[tuple[float, float]]  # closed ranges, from one buffer's start to another's


@dataclass(eq=False)
class _Allocation:
    size: int
    first: int  # the times at which it is written, and last read
    last: int
    # The buffers that are live at the same time, with the distances at which they may overlap.
    neighbours: dict["_Allocation", Distances] = field(default_factory=dict)


def may_alias(a: Tensor, b: Tensor) -> bool:
    """Whether a C compiler allows for two such arrays sharing bytes."""
    return a.dtype == b.dtype or 1 in (a.dtype.itemsize, b.dtype.itemsize)


def storage(graph: Graph) -> dict[Tensor, Tensor]:
    """Maps the result of each reshape to the tensor that owns its bytes."""
    owners: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if isinstance(node.op, Reshape):
            owners[node.output] = owners.get(node.inputs[0], node.inputs[0])
    return owners


def lay_out(graph: Graph, needs: Mapping[Node, Needs]) -> Arena:
    """States keep their place from run to run; a node may write to one's `current`."""
    end = len(graph.nodes) + 1
    buffers = {x: _Allocation(_aligned(x.nbytes), 0, 0) for x in graph.sources}
    scratch: dict[Node, _Allocation] = {}
    for time, node in enumerate(graph.nodes, 1):
        if isinstance(node.op, Reshape):
            if node.inputs[0] in buffers:
                buffers[node.output] = buffers[node.inputs[0]]
            continue
        for x in node.inputs:
            if x in buffers:
                buffers[x].last = time
        for x in node.outputs:
            buffers.setdefault(x, _Allocation(_aligned(x.nbytes), time, time))
        if size := needs.get(node, Needs()).scratch:
            scratch[node] = _Allocation(_aligned(size), time, time)
    for x in [port.tensor for port in graph.outputs] + [state.current for state in graph.states]:
        if x in buffers:
            buffers[x].last = end

    every = sorted(dict.fromkeys([*buffers.values(), *scratch.values()]), key=lambda b: b.first)
    live = _connect(every, end)
    for time, node in enumerate(graph.nodes, 1):
        if overlaps := needs.get(node, Needs()).overlaps:
            live[time] -= _allow_overlaps(node, time, overlaps, buffers)
    placed = _search(every, max(live))
    holders: list[tuple[Tensor | Node, _Allocation]] = [*buffers.items(), *scratch.items()]
    return Arena(
        offsets={x: placed[buffer] for x, buffer in buffers.items()},
        scratch={node: placed[buffer] for node, buffer in scratch.items()},
        in_use=dict(zip(graph.nodes, live[1:-1], strict=True)),
        size=_top(placed),
        lower_bound=max(live),
        spans={x: Span(placed[b], b.size, b.first, b.last) for x, b in holders},
    )


def _aligned(size: float) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def _connect(buffers: Sequence[_Allocation], end: int) -> list[int]:
    """Makes neighbours of buffers that are live together. Returns the live bytes at each time."""
    live: list[_Allocation] = []
    totals, born = [], 0
    for time in range(end + 1):
        live = [buffer for buffer in live if buffer.last >= time]
        while born < len(buffers) and (new := buffers[born]).first == time:
            for old in live:
                old.neighbours[new], new.neighbours[old] = [], []
            live.append(new)
            born += 1
        totals.append(sum(buffer.size for buffer in live))
    return totals


def _allow_overlaps(
    node: Node, time: int, overlaps: Sequence[Overlap], buffers: Mapping[Tensor, _Allocation]
) -> int:
    """Records where the node's output may lie. Returns the most bytes that this can save."""
    output, saving = buffers[node.output], 0
    sources = [buffers.get(x) for x in node.inputs]
    for source in dict.fromkeys(sources):
        if source is None or source.last > time or output.first < time:
            continue
        # A buffer that is read as several inputs must suit each of them.
        positions = [position for position, other in enumerate(sources) if other is source]
        each = [{(x.low, x.high) for x in overlaps if x.input == at} for at in positions]
        distances = sorted(set.intersection(*each))
        source.neighbours[output] = distances
        output.neighbours[source] = [(-high, -low) for low, high in distances]
        shared = (Overlap(0, *ends).shared(source.size, output.size) for ends in distances)
        saving += max(shared, default=0)
    return min(saving, output.size)


def _search(buffers: Sequence[_Allocation], lower_bound: int) -> dict[_Allocation, int]:
    """Tries a few orders of placing. After each try, the buffers on top go first."""
    backward = list(reversed(buffers))
    tries = []
    for order in (backward, sorted(backward, key=lambda b: -b.size), list(buffers)):
        for _ in range(_RETRIES):
            placed: dict[_Allocation, int] = {}
            for buffer in order:
                placed[buffer] = _lowest_offset(buffer, placed)
            if _top(placed) <= lower_bound:
                return placed
            tries.append(placed)
            order = sorted(order, key=lambda b: placed[b] + b.size <= lower_bound)
    return min(tries, key=_top)


def _top(placed: Mapping[_Allocation, int]) -> int:
    return max((offset + buffer.size for buffer, offset in placed.items()), default=0)


def _lowest_offset(buffer: _Allocation, placed: Mapping[_Allocation, int]) -> int:
    barred: list[tuple[float, float]] = []  # closed ranges of offsets
    for other, distances in buffer.neighbours.items():
        if (start := placed.get(other)) is None:
            continue
        first: float = start - buffer.size + 1
        last = start + other.size - 1
        for low, high in sorted((start - high, start - low) for low, high in distances):
            barred.append((first, min(last, low - 1)))
            first = max(first, high + 1)
        barred.append((first, last))
    offset = 0
    for low, high in sorted(barred):
        if low <= offset <= high:
            offset = _aligned(high + 1)
    return offset
