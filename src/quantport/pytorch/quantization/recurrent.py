"""Keeps recurrent layers whole in the graph, and says which of their tensors are quantized."""

from collections.abc import Container, Iterable, Iterator
from operator import getitem

from torch.fx import Graph, Node

from quantport.pytorch import operators
from quantport.pytorch.nodes import arguments, aten, first_operand, is_state_update, operator_name
from quantport.pytorch.quantization.graphs import NodeWriter, erase_call, reachable, results_of
from quantport.pytorch.quantization.rolling import roll_cells
from quantport.pytorch.recurrence import GRU, LAYERS, LSTM, RELU, Call
from quantport.pytorch.speed import quick_tracing

_ADDING = operators.ARITHMETIC | {"lerp", "addcmul"}


@quick_tracing()
def rewrite_recurrence(graph: Graph) -> None:
    """Rolls loops over cells into layers, and splits a stack whose inner results must be seen."""
    roll_cells(graph)
    for node in [node for node in graph.nodes if node.target in LAYERS]:
        call: Call[Node] = Call(*arguments(node))
        hides_steps = call.layers > 1 or 1 in results_of(node).values()
        if call.drops or (_is_unbounded(node) and hides_steps):
            _unstack(node)


def weights(node: Node) -> list[Node]:
    """The matrices of a recurrent layer. Its biases stay float until it is lowered."""
    parameters = Call(*arguments(node)).parameters if node.target in LAYERS else []
    return [each for each in parameters if each.meta["val"].ndim == 2]


def initial_state(node: Node) -> Node | None:
    """For a final state of a recurrent layer, the state that it started as."""
    if node.target is getitem:
        layer, index = arguments(node)
        if layer.target in LAYERS and (index or _is_unbounded(layer)):
            return Call(*arguments(layer)).states[max(index - 1, 0)]
    return None


def memories(graph: Graph, varying: Container[Node]) -> Iterator[Node]:
    """The states that add up small changes, which 8 bits would round away.

    That is an LSTM's cell state, the state of a GRU that is handed from call to call, and a
    buffer that holds a running sum or average.
    """
    for node in graph.nodes:
        if is_state_update(node):
            yield from _running_sum(node)
        if node.target in (LSTM, GRU):
            states = Call(*arguments(node)).states
            ends = [end for end, index in results_of(node).items() if index == len(states)]
            if node.target is LSTM or (ends and states[0] in varying):
                yield from (states[-1], *ends)


def _running_sum(update: Node) -> set[Node]:
    """The nodes between a buffer and its next value, if they do arithmetic on the buffer."""

    def unmixed(nodes: Iterable[Node]) -> list[Node]:
        return [x for x in nodes if x.target not in LAYERS and operators.channel_axis(x) is None]

    after = reachable([first_operand(update)], lambda node: unmixed(node.users))
    path = after & reachable([update], lambda node: unmixed(node.all_input_nodes))
    return path if any(operator_name(node) in _ADDING for node in path) else set()


def _is_unbounded(node: Node) -> bool:
    """Whether a layer's hidden state comes from a ReLU or a projection, and not from a tanh.

    Only calibration can give it a range, so it is read from the output, where every step shows.
    """
    call: Call[Node] = Call(*arguments(node))
    return node.target is RELU or len(weights(node)) > 2 * call.layers * call.directions


def _unstack(node: Node) -> None:
    """One call for each layer of a stack, with any dropout as an operator that can be removed."""
    call: Call[Node] = Call(*arguments(node))
    write = NodeWriter(node)
    x, ends = call.input, []
    count = len(call.parameters) // call.layers
    for layer in range(call.layers):
        if layer and call.drops:
            x = write(aten.dropout.default, x, call.dropout, True)
        rows = (layer * call.directions, (layer + 1) * call.directions)
        states = [write(aten.slice.Tensor, state, 0, *rows) for state in call.states]
        parameters = list(call.parameters[layer * count : (layer + 1) * count])
        one = call._replace(input=x, parameters=parameters, layers=1, dropout=0.0)
        results = write(node.target, *one.with_states(states))
        x, *last = (write(getitem, results, index) for index in range(1 + len(states)))
        ends.append([_last_steps(write, x, call), *last[1:]] if _is_unbounded(node) else last)
    replacements = [x, *(_joined(write, list(parts)) for parts in zip(*ends, strict=True))]
    for result, index in results_of(node).items():
        result.replace_all_uses_with(replacements[index])
    erase_call(node)


def _last_steps(write: NodeWriter, sequence: Node, call: Call[Node]) -> Node:
    """The final state, read from the output. The reverse direction ends at the first step."""
    width = sequence.meta["val"].shape[2] // call.directions
    parts = []
    for direction, step in enumerate((-1, 0)[: call.directions]):
        row = write(aten.select.int, sequence, int(call.batch_first), step)
        row = write(aten.slice.Tensor, row, 1, direction * width, (direction + 1) * width)
        parts.append(write(aten.unsqueeze.default, row, 0))
    return _joined(write, parts)


def _joined(write: NodeWriter, parts: list[Node]) -> Node:
    return write(aten.cat.default, parts) if len(parts) > 1 else parts[0]
