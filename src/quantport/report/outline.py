"""The model's graph under the user's names, with the steps of a build that each layer became."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import optimization_hint

from quantport.pytorch.nodes import layer_name
from quantport.pytorch.ops.canonical import CANONICAL
from quantport.pytorch.quantization.graphs import operator_name
from quantport.report.layers import layers_of, module_of, operands, output_nodes, varying_nodes


@dataclass(frozen=True)
class Block:
    name: str
    operation: str
    shape: tuple[int, ...] | None  # of its result
    reads: tuple[int, ...]  # positions in the graph
    steps: tuple[int, ...]  # positions in the report's `layers`


def outline(program: ExportedProgram, steps: Sequence[str]) -> tuple[Block, ...]:
    """`steps` names the layer of each. A call that takes no step and does no work is left out."""
    layers = layers_of(program)
    heads = {x.head for x in layers if x.calls and (not x.only_moves or module_of(x.head)[1])}
    state = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    shown = {*steps, *map(layer_name, heads)}
    positions: dict[tuple[str, str], int] = {}
    names: list[str] = []
    calls: list[list[fx.Node]] = []
    reads: list[set[int]] = []
    sources: dict[fx.Node, set[int]] = {}
    for node in varying_nodes(program):
        sources[node] = {i for operand in operands(node) for i in sources.get(operand, ())}
        name = state.get(node.name) or layer_name(node)
        if node.op == "placeholder" or (name in shown and node.target not in CANONICAL):
            # The stack's keys tell the calls of one module apart.
            key = name, next(reversed(node.meta.get("nn_module_stack") or [""]))
            if (index := positions.setdefault(key, len(names))) == len(names):
                names.append(name)
                calls.append([])
                reads.append(set())
            calls[index].append(node)
            reads[index] |= {earlier for earlier in sources[node] if earlier < index}
            sources[node] = {index}
    kinds = [_operation(nodes, heads, state) for nodes in calls]
    shapes = [next(filter(None, map(_shape, reversed(nodes))), None) for nodes in calls]
    ports = {f"output_{index}": node for index, node in enumerate(output_nodes(program))}
    known = {*names, *ports}
    for name in [*(name for name in dict.fromkeys(steps) if name not in known), *ports]:
        port = ports.get(name)
        names.append(name)
        kinds.append("output" if port else "")
        shapes.append(_shape(port) if port else None)
        reads.append(sources.get(port, set()) if port else set())
    ordered = (tuple(sorted(each)) for each in reads)
    return tuple(map(Block, names, kinds, shapes, ordered, assign(steps, names)))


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


def _operation(calls: list[fx.Node], heads: set[fx.Node], state: dict[str, str | None]) -> str:
    if calls[0].op == "placeholder":
        return "state" if state[calls[0].name] else "input"
    working = dict.fromkeys(operator_name(call) for call in calls if call in heads)
    return ", ".join(name for name in working if name != "getitem") or operator_name(calls[0])


def _shape(node: fx.Node) -> tuple[int, ...] | None:
    value = node.meta.get("val")
    return tuple(map(optimization_hint, value.shape)) if isinstance(value, Tensor) else None
