"""Builds, runs and saves the TOSA form of a model."""

from collections.abc import Sequence

import numpy as np

from quantport import ir
from quantport.errors import QuantportError
from quantport.passes.rewriting import remove_dead_nodes
from quantport.targets.integer import IntegerBuild
from quantport.targets.tosa.engine import run_reference_model
from quantport.targets.tosa.expression_rules import LEGALIZATIONS, SIMPLIFICATIONS
from quantport.targets.tosa.operator_rules import OPERATOR_RULES
from quantport.targets.tosa.rewriter import (
    ExpressionRule,
    OperatorRules,
    rewrite_expressions,
    rewrite_operators,
)
from quantport.targets.tosa.translate import translate


def legalize(
    graph: ir.Graph,
    operator_rules: OperatorRules = OPERATOR_RULES,
    sweeps: Sequence[Sequence[ExpressionRule]] = (SIMPLIFICATIONS, LEGALIZATIONS),
) -> ir.Graph:
    """Rewrites `graph`, bit for bit, into what `translate` can write. An NPU has further rules."""
    if graph.states:
        readers = graph.readers()[graph.states[0].current]
        layer = next((node.layer for node in readers), "")
        raise QuantportError(
            f"layer {layer!r}: it reads a buffer that forward writes, and a TOSA graph here keeps "
            "nothing between calls. Pass the buffer as an input and return it as an output."
        )
    graph = remove_dead_nodes(rewrite_operators(graph, operator_rules))
    for rules in sweeps:
        graph = rewrite_expressions(graph, *rules)
    ir.verify(graph)
    return graph


def execute(graph: ir.Graph, flatbuffer: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    results = run_reference_model(flatbuffer, inputs)
    pairs = zip(results, graph.sinks, strict=True)
    return [np.frombuffer(data, x.dtype).reshape(x.shape).copy() for data, x in pairs]


class TosaBuild(IntegerBuild):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.legal = self.legalized()
        self.tosa = translate(self.legal)

    def legalized(self) -> ir.Graph:
        return legalize(self.graph)

    def execute(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        given = dict(zip(self.graph.sources, inputs, strict=True))
        return execute(self.legal, self.tosa.flatbuffer, [given[x] for x in self.legal.sources])

    def reset(self) -> None:
        """A model with state is refused, so there is nothing to restore."""

    def files(self) -> dict[str, bytes]:
        return {f"{self.name}.tosa": self.tosa.flatbuffer}
