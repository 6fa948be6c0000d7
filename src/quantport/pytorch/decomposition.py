"""Rewrites the calls that have no rule into simpler ones, with PyTorch's decompositions.

`run_decompositions` traces the whole program again, however few calls it changes. So only those
calls are traced, and the others are copied. PyTorch's own trace takes over if a
decomposition writes in place or depends on the data.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from operator import getitem
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor, fx
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx.node import map_aggregate

from quantport.pytorch import compat
from quantport.pytorch.nodes import schema_arguments
from quantport.pytorch.rules import RULES
from quantport.pytorch.rules.builder import Rules, aten
from quantport.pytorch.rules.pointwise import is_pointwise
from quantport.pytorch.speed import is_tested, quick_tracing

_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TRACED = fx.Node | Tensor | SymInt | SymFloat  # a symbol has no node, so PyTorch takes over


def decompose(program: ExportedProgram, calls: Sequence[fx.Node]) -> ExportedProgram:
    """`calls` are the ones that have to be lowered. If all have a rule, nothing changes."""
    joining = {node.target for node in calls if len(node.all_input_nodes) > 1}

    def lacks_rule(target: Any) -> bool:
        is_aten = getattr(target, "namespace", None) == "aten"
        return is_aten and target not in RULES and (target in joining or not is_pointwise(target))

    if not any(lacks_rule(node.target) for node in calls):
        return program
    table = {op: function for op, function in _decompositions().items() if lacks_rule(op)}
    with quick_tracing():
        if is_tested("torch"):
            with suppress(Exception):  # if the model is at fault, PyTorch's own trace will say so
                return _Decomposer(table).rewrite(program)
        return program.run_decompositions(table)


@cache
def _decompositions() -> Rules:
    table = torch.export.default_decompositions().materialize()
    return table | {aten.rrelu_with_noise_functional.default: _settled_rrelu}


def _settled_rrelu(
    x: Any, noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Any:
    """Outside training, a randomized leaky ReLU has the mean of its slopes."""
    if training:
        return NotImplemented
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise.clone()


def _is_composite_view(op: Any) -> bool:
    """Export always opens up an operator such as `reshape`, which may return a view or a copy."""
    aliases = any(formal.alias_info for formal in schema_arguments(op))
    may_alias = aliases or torch.Tag.maybe_aliasing_or_mutating in op.tags
    return may_alias and compat.has_kernel(op.name(), "CompositeImplicitAutograd")


class _Decomposer(compat.TorchDispatchMode):
    """Names every call anew, as a trace does, so that layers have the same names either way."""

    def __init__(self, table: Rules) -> None:
        super().__init__()
        self.table, self.graph = table, fx.Graph()
        self.nodes: dict[Any, Any] = {}  # the new node of each old node and of each fake tensor

    def rewrite(self, program: ExportedProgram) -> ExportedProgram:
        fake_mode = program.graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode
        with compat.dispatching_as_export(), fake_mode:
            for self.origin in program.graph.nodes:
                self.nodes[self.origin] = self._rewritten(self.origin)
        self.graph.eliminate_dead_code()
        results: Any = self.graph.output_node().args[0]
        outputs = [
            replace(spec, arg=replace(spec.arg, name=node.name))
            for spec, node in zip(program.graph_signature.output_specs, results, strict=True)
        ]
        signature = ExportGraphSignature(program.graph_signature.input_specs, outputs)
        rest = program.state_dict, program.range_constraints, program.module_call_graph
        root = program.graph_module
        return ExportedProgram(root, self.graph, signature, *rest, constants=program.constants)

    def _rewritten(self, node: Any) -> Any:
        if node.op != "call_function":
            copy = self.graph.node_copy(node, self.nodes.__getitem__)
            copy.name = node.name  # fx would avoid the name of a builtin such as `input`
            return copy
        if node.target is getitem:
            return self.nodes[node.args[0]][node.args[1]]
        if node.target not in self.table:
            return self._record(node.target, (node.args, node.kwargs), node.meta.get("val"))
        self.nodes.update({x.meta["val"]: self.nodes[x] for x in node.all_input_nodes})
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        with self:
            return self._nodes_of(node.target(*args, **kwargs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.detach.default:  # PyTorch's factories call it on what they return
            return args[0]
        with self:
            if func in self.table:
                if (result := self.table[func](*args, **kwargs)) is not NotImplemented:
                    return result
            elif _is_composite_view(func):
                return func.decompose(*args, **kwargs)
        if compat.schema_of(func).is_mutable or not _DATA_DEPENDENT.isdisjoint(func.tags):
            raise NotImplementedError(f"{func} needs PyTorch's own trace")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple | list):  # and not the answer to a query
            recorded = self._record(func, (args, kwargs), result)
            self.nodes.update(zip(*map(compat.pytree.tree_leaves, (result, recorded)), strict=True))
        return result

    def _record(self, target: Any, arguments: Any, result: Any) -> Any:
        """Adds a call. Returns its node, or a node for each of its results."""
        name = getattr(target, "overloadpacket", target).__name__
        args, kwargs = self._nodes_of(arguments)
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta = {**self.origin.meta, "val": result}
        if not isinstance(result, tuple | list):
            return node
        self.nodes[node] = node  # the calls of `getitem` name it directly
        return [self._record(getitem, ((node, i), {}), item) for i, item in enumerate(result)]

    def _nodes_of(self, values: Any) -> Any:
        return map_aggregate(values, lambda x: self.nodes[x] if isinstance(x, _TRACED) else x)
