"""Rolls a Python loop over a recurrent cell, which tracing unrolled, back into one layer."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from quantport.pytorch.nodes import arguments, aten, first_operand, has_tag, is_state_update
from quantport.pytorch.quantization.graphs import NodeWriter, erase_call, results_of
from quantport.pytorch.recurrence import CELLS, Call

_ROW = "quantport_row"  # in a node's meta: the sequence that it is a step of, and which step


def roll_cells(graph: Graph) -> None:
    cells = [node for node in graph.nodes if node.target in CELLS]
    if not cells:
        return
    for node in graph.nodes:
        if source := _unchanged_source(node):
            node.replace_all_uses_with(source)
    graph.eliminate_dead_code()
    rolled: set[Node] = set()
    for cell in cells:
        if cell not in rolled and cell.users:
            chain, dependents = _chain(cell)
            _roll(chain, dependents)
            rolled.update(chain)
    for node in list(graph.nodes):
        if node.target in (aten.stack.default, aten.cat.default):
            _roll_results(node)
    for node in graph.nodes:
        node.meta.pop(_ROW, None)
    graph.eliminate_dead_code()


def _unchanged_source(node: Node) -> Node | None:
    """Sees through a `:` in an index, and a batch axis that one cell drops and the next adds."""
    if node.target is aten.slice.Tensor:
        source, _, start, end, step = arguments(node)
        return source if not start and end in (None, 2**63 - 1) and step == 1 else None
    if node.target is aten.unsqueeze.default and first_operand(node).target is aten.squeeze.dim:
        source, axis = arguments(first_operand(node))
        return source if axis == arguments(node)[1] == 0 and _rank(source) == _rank(node) else None
    return None


def _chain(first: Node) -> tuple[list[Node], list[Node]]:
    """The cell calls from `first` on that depend on each other through the state alone.

    Also returns the other nodes among those calls that use their results.
    """
    chain, dependents = [first], list[Node]()
    reached = {first}
    while following := _following(chain[-1]):
        between, node = [], chain[-1].next
        while node is not following:
            if is_state_update(node):
                return chain, dependents
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
                between.append(node)
            node = node.next
        if following.args[0] in reached:
            break
        reached.add(following)
        chain.append(following)
        dependents += between
    return chain, dependents


def _following(cell: Node) -> Node | None:
    """The next call of the same cell, on the state that this call returns.

    Nothing else may read an LSTM's cell state, since a layer returns only the last one.
    """
    results = sorted(ends := results_of(cell), key=ends.__getitem__)
    parameters = Call.of_cell(*arguments(cell)).parameters
    for user in results[0].users if results else ():
        if user.target is cell.target and all(len(each.users) == 1 for each in results[1:]):
            call = Call.of_cell(*arguments(user))
            if call.states == results and call.parameters == parameters:
                return user
    return None


def _roll(chain: list[Node], dependents: list[Node]) -> None:
    write = NodeWriter(chain[-1])
    inputs = [arguments(cell)[0] for cell in chain]
    if len(chain) == 1:
        x = write(aten.unsqueeze.default, inputs[0], 0)
    else:
        x = _sequence(write, inputs) or write(aten.stack.default, inputs)
    call = Call.of_cell(x, *arguments(chain[0])[1:])
    states = [write(aten.unsqueeze.default, state, 0) for state in call.states]
    layer = write(CELLS[chain[0].target], *call.with_states(states))
    sequence, *ends = (write(getitem, layer, index) for index in range(1 + len(states)))
    for step, cell in enumerate(chain):
        for result, index in results_of(cell).items():
            if cell is chain[-1]:
                new = write(aten.select.int, ends[index], 0, 0)
            elif index == 0:
                new = write(aten.select.int, sequence, 0, step)
            else:
                continue
            if index == 0 and len(chain) > 1:
                new.meta[_ROW] = (sequence, 0, step)
            result.replace_all_uses_with(new)
    for node in dependents:  # they have to wait for the whole sequence
        chain[-1].prepend(node)
    for cell in reversed(chain):
        erase_call(cell)


def _roll_results(join: Node) -> None:
    """stack([f(x[0]), f(x[1]), ...]) = f(x)."""
    parts, axis = arguments(join)
    axis %= _rank(join)
    write = NodeWriter(join)
    if sequence := _sequence(write, parts):
        joined = _moved(write, sequence, 0, axis)
        if join.target is aten.cat.default:
            joined = write(aten.flatten.using_ints, joined, axis, axis + 1)
        join.replace_all_uses_with(joined)


def _sequence(write: NodeWriter, steps: Sequence[Node]) -> Node | None:
    """`stack(steps)`, if that needs no call for each step."""
    rows = [_row(step) for step in steps]
    if all(rows):
        return _consecutive(write, *zip(*filter(None, rows), strict=True))
    first = steps[0]
    if len(steps) < 2 or any(step.target is not first.target or step.kwargs for step in steps):
        return None
    columns = list(zip(*map(arguments, steps), strict=True))
    varying = [any(x != column[0] for x in column) for column in columns]
    if not any(varying):
        return None
    args = [column[0] for column in columns][: max(len(step.args) for step in steps)]
    if first.target in (aten.squeeze.dim, aten.unsqueeze.default) and not varying[1]:
        args[1] += args[1] >= 0
    elif first.target is aten.linear.default:
        if any(varying[1:]):
            return None
    elif not has_tag(first, torch.Tag.pointwise) or any(
        isinstance(x, Node) and differs and _rank(x) != _rank(first)
        for x, differs in zip(args, varying, strict=False)
    ):
        return None
    for index, column in enumerate(columns):
        if varying[index]:
            is_tensor = all(isinstance(x, Node) for x in column)
            if not is_tensor or not (operand := _sequence(write, column)):
                return None
            args[index] = operand
    whole = write(first.target, *args)
    whole.meta.update(first.meta, val=whole.meta["val"])  # it keeps its layer's name
    return whole


def _row(node: Node) -> tuple[Node, int, int] | None:
    """The tensor, axis and index that the node selects."""
    if _ROW in node.meta:
        return node.meta[_ROW]
    if node.target is aten.select.int:
        source, axis, index = arguments(node)
    elif node.target is getitem and first_operand(node).target is aten.unbind.int:
        (source, axis), index = arguments(first_operand(node)), node.args[1]
    else:
        return None
    size = source.meta["val"].shape[axis]
    fixed = isinstance(size, int) and isinstance(index, int)
    return (source, axis % _rank(source), index % size) if fixed else None


def _consecutive(
    write: NodeWriter, sources: Sequence[Node], axes: Sequence[int], indices: Sequence[int]
) -> Node | None:
    ascending = tuple(range(min(indices), max(indices) + 1))
    if len(set(sources)) > 1 or len(set(axes)) > 1 or indices not in (ascending, ascending[::-1]):
        return None
    x = _moved(write, sources[0], axes[0], 0)
    if len(indices) < x.meta["val"].shape[0]:
        x = write(aten.slice.Tensor, x, 0, ascending[0], ascending[-1] + 1)
    return x if indices == ascending else write(aten.flip.default, x, [0])


def _moved(write: NodeWriter, x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(_rank(x)) if axis != source]
    order.insert(destination, source)
    return x if source == destination else write(aten.permute.default, x, order)


def _rank(node: Any) -> int:
    return node.meta["val"].ndim
