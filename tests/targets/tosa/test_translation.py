"""Every operator and primitive on Arm's reference model, against the interpreter."""

import numpy as np
import pytest

from quantport import QuantportError, ir
from quantport.engines.process import shared_worker
from quantport.ir import FLOAT32, INT8, INT32, operand
from quantport.targets.tosa import WORKER, execute
from quantport.targets.tosa.expression_rules import TOSA_SWEEPS
from quantport.targets.tosa.operator_rules import TOSA_RULES
from quantport.targets.tosa.rewriter import legalize
from quantport.targets.tosa.translation import translate
from support.c_graphs import Layers
from support.operator_graphs import FAMILIES, assert_same_results, built


def on_reference_model(graph):
    legal = legalize(graph, TOSA_RULES, TOSA_SWEEPS)
    flatbuffer = translate(legal).flatbuffer
    return lambda inputs: execute(legal, flatbuffer, inputs)


@pytest.mark.parametrize("family", FAMILIES)
def test_integers(family):
    net = built(family)
    assert_same_results(net, on_reference_model(net.graph))


def test_floats_that_stay_exact():
    net = Layers()
    a, b = operand(0, FLOAT32), operand(1, FLOAT32)
    x = net.input((64,), FLOAT32)
    odd = ir.Tensor.constant(np.resize(np.float32([0, -0.0, np.nan, np.inf, 0.5, 2.5, -3.5]), 64))
    net.case(ir.Map(a * b + a - 0.1), x, net.input((64,), FLOAT32))
    net.case(ir.Map(a.minimum(b)), x, odd)
    net.case(ir.Map((a * 0).maximum(b)), x, odd)
    net.case(ir.Map((a * 0 + b).maximum(-128).minimum(127).cast(INT32)), x, odd)
    net.case(ir.Map(operand(0, INT32).cast(FLOAT32)), net.input((64,), INT32))
    net.case(ir.Map(operand(0, INT8).lookup(net.values(256, FLOAT32))), net.input((9,)))
    net.case(ir.Pad(((1, 1),), -np.inf), x)
    assert_same_results(net, on_reference_model(net.graph))


@pytest.mark.parametrize(
    ("op", "shape", "cause"),
    [
        (ir.Map(operand(0, FLOAT32) / 3.0), (4,), "no exact form"),
        (ir.Reduce("sum", (0,), operand(0, FLOAT32)), (4,), "many floats"),
        (ir.Pool("sum", ir.Window((2, 2))), (1, 2, 2, 1), "many floats"),
        (ir.Reshape((2,) * 7), (128,), "7 axes"),
    ],
)
def test_refusals_name_the_layer(op, shape, cause):
    net = Layers()
    net.output(net.graph.add(op, net.input(shape, FLOAT32), layer="head.odd").output)
    with pytest.raises(QuantportError, match=f"'head.odd'.*{cause}"):
        legalize(net.graph, TOSA_RULES, TOSA_SWEEPS)


def test_the_reference_model_stays_alive_and_recovers_from_failure():
    net = Layers()
    net.case(ir.Map(operand(0, INT32) + 1), net.input((1,), INT32, (0, 9)))
    run = on_reference_model(net.graph)
    assert_same_results(net, run)
    worker = shared_worker(WORKER)
    assert_same_results(net, run)
    assert shared_worker(WORKER) is worker

    with pytest.raises(QuantportError, match=r"(?s)stopped with status 1.*TOSA_UNPREDICTABLE"):
        run([np.int32([2**31 - 1])])
    assert_same_results(net, run)
    with pytest.raises(QuantportError, match="reference model stopped with status"):
        execute(net.graph, b"not a flatbuffer", net.draw())
    assert_same_results(net, run)
