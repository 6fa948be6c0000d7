"""The verifier and the printer."""

from dataclasses import replace

import numpy as np
import pytest

from quantport import ir


def small_graph():
    x = ir.Tensor((1, 4, 4, 1), ir.INT8)
    graph = ir.Graph([ir.Port(x, "image", 0.5, -128)])
    pooled = graph.add(ir.Pool("max", ir.Window((2, 2), (2, 2))), x, layer="pool").output
    wide = ir.operand(0, ir.INT8).cast(ir.INT32)
    graph.outputs = [ir.Port(graph.add(ir.Map(wide * wide + 1), pooled).output)]
    return graph


def test_text():
    assert ir.to_text(small_graph()).splitlines() == [
        "input %0: int8[1,4,4,1] name='image' scale=0.5 zero_point=-128",
        "%1: int8[1,2,2,1] = pool(%0, kind='max', window=(kernel=(2, 2), stride=(2, 2)))  # 'pool'",
        "%2: int32[1,2,2,1] = map(%1, body={t0 = int32($0); add(mul(t0, t0), 1)})",
        "output %2",
    ]


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda nodes: nodes[::-1], "written before it is read"),
        (lambda nodes: nodes[:1] + nodes, "written once"),
        (lambda nodes: nodes[:1], "written before it is read"),
        (lambda nodes: [replace(nodes[0], op=ir.Pool("max", ir.Window()))], "'pool': the results"),
        (lambda nodes: [replace(nodes[0], op=ir.Reshape((5,)))], "keeps the size"),
    ],
)
def test_verifier_rejects(damage, rule):
    graph = small_graph()
    ir.verify(graph)
    with pytest.raises(ir.InvalidGraph, match=rule):
        ir.verify(replace(graph, nodes=damage(graph.nodes)))


def test_a_sum_that_could_overflow_is_rejected():
    conv = ir.Conv(np.full((1, 1, 1, 8), 127, np.int8), np.array([2**31 - 1000]), ir.Window())
    with pytest.raises(ir.InvalidGraph, match="fits 32 bits"):
        conv.infer(ir.Tensor((1, 1, 1, 8), ir.INT8))
