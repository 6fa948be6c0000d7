"""Reduces every dialect of quantized operators to the canonical ones."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram

from quantport.errors import QuantportError
from quantport.nodes import arguments, layer_name
from quantport.ops import CANONICAL, NAMESPACES, find_operator
from quantport.ops.tracing import Rewriter


def is_canonical(program: ExportedProgram) -> bool:
    return not any(map(_is_foreign, program.graph.nodes))


def in_canonical_operators(program: ExportedProgram) -> fx.GraphModule:
    """A module that computes what the functional `program` does, and exports as canonical."""
    rewriter = Rewriter(program.module(check_guards=False))
    for node in filter(_is_foreign, rewriter.module.graph.nodes):
        rewriter.replace(node, _rewrite_of(node), arguments(node))
    return rewriter.finish()


def _is_foreign(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in NAMESPACES and node.target not in CANONICAL


def _rewrite_of(node: Any) -> Any:
    name = node.target.name()
    operator = find_operator(name)
    if operator and operator.rewrite:
        return operator.rewrite
    raise QuantportError(
        f"layer {layer_name(node)!r}: {name} is not supported"
        f"{f', since {operator.reason}' if operator else ''}. Quantize the model another way; "
        "`quantport ops` lists the operators that are."
    )
