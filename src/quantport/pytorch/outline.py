"""Makes the table of layers from an exported program."""

from collections import defaultdict

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import optimization_hint

from quantport import ir
from quantport.pytorch.layers import layers_of, module_of, operands, output_nodes
from quantport.pytorch.nodes import layer_name, operator_name, varying_nodes
from quantport.pytorch.ops.canonical import CANONICAL


def layer_table(program: ExportedProgram) -> list[ir.Layer]:
    """One row for each call of a PyTorch module, and for each operator in the user's own code."""
    layers = layers_of(program)
    heads = {x.head for x in layers if x.calls and (not x.only_moves or module_of(x.head)[1])}
    major = set(map(layer_name, heads))
    stored = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    positions: dict[tuple[str, str], int] = {}
    calls: dict[int, list[fx.Node]] = defaultdict(list)
    reads: dict[int, set[int]] = defaultdict(set)
    sources: dict[fx.Node, set[int]] = defaultdict(set)
    for node, varying in varying_nodes(program, operands).items():
        sources[node] = {index for operand in varying for index in sources[operand]}
        if node.op != "output" and node.target not in CANONICAL:
            # The stack's keys tell the calls of one module apart.
            call = next(reversed(node.meta.get("nn_module_stack") or [""]))
            name = stored.get(node.name) or layer_name(node)
            index = positions.setdefault((name, call), len(positions))
            calls[index].append(node)
            reads[index] |= {earlier for earlier in sources[node] if earlier < index}
            sources[node] = {index}

    table = []
    for (name, _), index in positions.items():
        first, is_minor = calls[index][0], False
        if first.op == "placeholder":
            operation = "state" if stored[first.name] else "input"
        else:
            working = dict.fromkeys(operator_name(call) for call in calls[index] if call in heads)
            operation = ", ".join(x for x in working if x != "getitem") or operator_name(first)
            is_minor = name not in major
        shape = next(filter(None, map(_shape, reversed(calls[index]))), None)
        table.append(ir.Layer(name, operation, shape, tuple(sorted(reads[index])), is_minor))
    for index, node in enumerate(output_nodes(program)):
        table.append(ir.Layer(f"output_{index}", "output", _shape(node), tuple(sources[node])))
    return table


def _shape(node: fx.Node) -> tuple[int, ...] | None:
    value = node.meta.get("val")
    return tuple(map(optimization_hint, value.shape)) if isinstance(value, Tensor) else None
