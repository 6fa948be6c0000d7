"""Decides which tensors are rounded to integers, and which of those share a scale.

A run of operators that a target computes in one step is rounded only at its end.
"""

from collections.abc import Iterable
from enum import Enum, auto

import torch
from torch import Tensor
from torch.fx import Graph, Node

from quantport.pytorch import operators
from quantport.pytorch.nodes import (
    argument,
    first_operand,
    has_tag,
    is_float,
    is_state_update,
    operator_name,
    varying_nodes,
)
from quantport.pytorch.quantization import recurrent
from quantport.pytorch.quantization.masks import masked_nodes


class Effect(Enum):
    """What one operator does to its activations."""

    CAST = auto()  # an integer to float
    SCALE = auto()  # arithmetic with a scalar
    AFFINE = auto()  # arithmetic with a constant tensor
    CLAMP = auto()
    POINTWISE = auto()
    SELECT = auto()
    ACCUMULATE = auto()
    OTHER = auto()


class Run(Enum):
    """What has been computed since the last rounding."""

    INTEGER = auto()
    SCALED = auto()
    TABLE = auto()
    AFFINE = auto()
    ACCUMULATED = auto()
    CLOSED = auto()


_STARTS = {
    Effect.CAST: Run.INTEGER,
    Effect.SCALE: Run.SCALED,
    Effect.AFFINE: Run.AFFINE,
    Effect.CLAMP: Run.TABLE,
    Effect.POINTWISE: Run.TABLE,
    Effect.ACCUMULATE: Run.ACCUMULATED,
}
_FROM_SCALED = {
    effect: _STARTS[effect]
    for effect in (Effect.SCALE, Effect.AFFINE, Effect.CLAMP, Effect.POINTWISE)
}
_CONTINUES = {
    Run.INTEGER: {**_FROM_SCALED, Effect.SELECT: Run.INTEGER},
    Run.SCALED: _FROM_SCALED,
    Run.TABLE: dict.fromkeys((Effect.SCALE, Effect.CLAMP, Effect.POINTWISE), Run.TABLE),
    Run.AFFINE: {
        Effect.SCALE: Run.AFFINE,
        Effect.AFFINE: Run.AFFINE,
        Effect.CLAMP: Run.ACCUMULATED,
    },
    Run.ACCUMULATED: {Effect.CLAMP: Run.ACCUMULATED, Effect.SELECT: Run.ACCUMULATED},
    Run.CLOSED: {},
}
_MAY_BRANCH = (Run.INTEGER, Run.SCALED, Run.TABLE)


class Placement:
    """The rounded tensors of a graph, in groups that share a scale and a zero point."""

    def __init__(self, graph: Graph) -> None:
        self.updates = [node for node in graph.nodes if is_state_update(node)]
        self.operands = varying_operands(graph)
        self.users: dict[Node, list[Node]] = {node: [] for node in self.operands}
        for node, operands in self.operands.items():
            for operand in operands:
                self.users[operand].append(node)
        self._masked = masked_nodes(graph)
        self.ends = {node for node, operands in self.operands.items() if not operands}
        while self._end_runs():
            pass
        self._leaders: dict[Node, Node] = {}
        self._share()

    def is_rounded(self, node: Node) -> bool:
        exempt = node in self._masked or _is_transparent(node)
        return node in self.ends and is_float(node) and not exempt

    def group(self, node: Node) -> Node:
        """The node that represents all nodes with the same quantization parameters as this one."""
        leader = node
        while leader in self._leaders:
            leader = self._leaders[leader]
        if leader is not node:
            self._leaders[node] = leader
        return leader

    def rounded_operands(self, node: Node) -> list[Node]:
        """The node's rounded activations, and the constants that it copies among them."""
        name = operator_name(node)
        if name in operators.COPYING and node not in self._masked:
            constants = [operand for operand in _read_by(node) if operand not in self.operands]
        else:
            constants = []
        rounded = [operand for operand in self.operands[node] if self.is_rounded(operand)]
        return rounded + [constant for constant in constants if is_float(constant)]

    def boundary(self, nodes: Iterable[Node]) -> set[Node]:
        """The groups that the runs through `nodes` read and write."""
        nodes = list(nodes)
        found = set()
        inputs = [operand for node in nodes for operand in self.operands[node]]
        for todo, neighbours in ((inputs, self.operands), (nodes, self.users)):
            seen = set()
            while todo:
                node = todo.pop()
                if node in self.ends and isinstance(node.meta.get("val"), Tensor):
                    found.add(self.group(node))
                elif node not in seen:
                    seen.add(node)
                    todo += neighbours[node]
        return found

    def _end_runs(self) -> bool:
        """Ends each run that an operator cannot continue; returns whether any was ended."""
        before = len(self.ends)
        runs: dict[Node, Run] = {}
        sources: dict[Node, Node] = {}  # the rounded tensor that a run started from
        for node, operands in self.operands.items():
            if not operands:
                continue
            pending = [operand for operand in operands if operand not in self.ends]
            origins = {sources[operand] if operand in pending else operand for operand in operands}
            effect = self._effect(node, unary=len(origins) == 1)
            onward = {self._continued(operand, runs[operand], node, effect) for operand in pending}
            if len(onward) == 1 and (run := onward.pop()):
                runs[node], sources[node] = run, origins.pop()
            else:
                self.ends.update(pending)
                effect = self._effect(node, unary=len(operands) == 1)
                runs[node], sources[node] = _STARTS.get(effect, Run.CLOSED), operands[0]
            users = len(self.users[node])
            if runs[node] is Run.CLOSED or (users != 1 and runs[node] not in _MAY_BRANCH):
                self.ends.add(node)
        return len(self.ends) > before

    def _continued(self, operand: Node, run: Run, node: Node, effect: Effect) -> Run | None:
        if run is Run.ACCUMULATED and effect is Effect.SELECT and not self._leads_to_clamp(node):
            return None
        if effect is Effect.AFFINE and len(self.users[operand]) > 1:
            return None
        return _CONTINUES[run].get(effect)

    def _leads_to_clamp(self, node: Node) -> bool:
        """Whether only data movement lies between `node` and a clamp.

        In `relu(max_pool(conv(x)))`, rounding after the ReLU gains a bit of precision.
        """
        while len(self.users[node]) == 1 and is_float(node):
            (node,) = self.users[node]
            effect = self._effect(node, unary=len(self.operands[node]) == 1)
            if effect is not Effect.SELECT:
                return effect is Effect.CLAMP
        return False

    def _effect(self, node: Node, unary: bool) -> Effect:
        name, operands = operator_name(node), self.operands[node]
        constants = [x.meta.get("val") for x in _read_by(node) if x not in self.operands]
        scalar = all(x.numel() == 1 for x in constants if isinstance(x, Tensor))
        if node in self._masked:
            return Effect.OTHER
        if unary and name in operators.SELECTING and first_operand(node) is operands[0]:
            return Effect.SELECT
        if name in operators.CASTS and is_float(node) and not is_float(operands[0]):
            return Effect.CAST
        if name in operators.ARITHMETIC and self._is_affine(node):
            return Effect.SCALE if scalar else Effect.AFFINE
        if unary and scalar and _is_pointwise(node):
            clamps = name in operators.CLAMPS and len(operands) == 1
            return Effect.CLAMP if clamps else Effect.POINTWISE
        if name in operators.ACCUMULATING or operators.channel_axis(node) is not None:
            return Effect.ACCUMULATE
        return Effect.OTHER

    def _is_affine(self, node: Node) -> bool:
        varying = [isinstance(x, Node) and x in self.operands for x in node.args]
        divides = "div" in operator_name(node)
        exact = is_float(node) and not argument(node, "rounding_mode")
        return sum(varying) == 1 and exact and (varying[0] or not divides)

    def _share(self) -> None:
        for node, operands in self.operands.items():
            if node in self._masked:
                continue
            if operator_name(node) in operators.JOINING:
                # A tensor with other readers keeps its own, finer scale.
                shared = [operand for operand in operands if self._has_one_reader(operand)]
            elif node in self.updates:
                shared = [first_operand(node), *operands]
            elif _moves(node) and first_operand(node) in self.ends:
                shared = [first_operand(node)]
            elif (start := recurrent.initial_state(node)) and self.group(start).op == "placeholder":
                shared = [start]  # so that the caller can hand the codes straight back
            else:
                continue
            for operand in shared:
                if self.group(operand) is not self.group(node):
                    self._leaders[self.group(node)] = self.group(operand)

    def _has_one_reader(self, node: Node) -> bool:
        while len(self.users[node]) == 1:
            if not (_moves(node) and first_operand(node) in self.ends):
                return True
            node = first_operand(node)
        return False


def varying_operands(graph: Graph) -> dict[Node, list[Node]]:
    """Each varying node with its varying operands, where reading a shape does not count."""
    return varying_nodes(graph, _read_by)


def _read_by(node: Node) -> list[Node]:
    """The operands whose values the node reads. A copy does not read its destination."""
    operands = operators.value_operands(node)
    return operands[1:] if operator_name(node) in ("copy", "copy_") else operands


def _is_pointwise(node: Node) -> bool:
    name = operator_name(node)
    tagged = has_tag(node, torch.Tag.pointwise)
    return tagged or name in operators.CLAMPS | operators.ACTIVATIONS | operators.CASTS


def _is_transparent(node: Node) -> bool:
    """Dropout in training must not widen a range, and a state update makes no new tensor."""
    return operator_name(node) in operators.DROPOUTS or (is_state_update(node) and not node.users)


def _moves(node: Node) -> bool:
    name = operator_name(node)
    if name == "getitem":
        return _moves(first_operand(node))
    return name in operators.SELECTING or name in operators.PADDING or name in operators.DROPOUTS
