"""The rewrites for each NPU keep every bit, and Vela takes what they leave."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from quantport import QuantportError, ir
from quantport.ir import FLOAT32, INT8, INT16, INT32, operand
from quantport.passes.rewriting import remove_dead_nodes
from quantport.targets.ethos_u import compile_for, legalize_for
from quantport.targets.ethos_u.vela import configure
from quantport.targets.tosa import execute
from quantport.targets.tosa.translation import translate
from support.c_graphs import Layers
from support.operator_graphs import FAMILIES, assert_same_results, built

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def compiled_exactly(net, accelerator):
    legal = legalize_for(accelerator, net.graph)
    tosa = translate(legal)

    def read(inputs):
        return [x for x, y in zip(inputs, net.graph.sources, strict=True) if y in legal.sources]

    assert_same_results(net, lambda inputs: ir.Interpreter(legal).run(read(inputs)))
    assert_same_results(net, lambda inputs: execute(legal, tosa.flatbuffer, read(inputs)))
    return compile_for(configure(accelerator, {}), legal, tosa)


def needs_a_u85(node):
    x = node.inputs[0]
    if isinstance(node.op, ir.Gather) and node.inputs[1].data is None:
        return x.data is None or x.dtype not in (INT8, INT16)
    return isinstance(node.op, ir.MatMul) and x.dtype == INT16


@pytest.mark.parametrize("accelerator", [U55, U85])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator(family, accelerator):
    net = built(family, seed=1)
    if accelerator == U55:
        lacking = {node.output for node in net.graph.nodes if needs_a_u85(node)}
        outputs = [port for port in net.graph.outputs if port.tensor not in lacking]
        net.graph = remove_dead_nodes(replace(net.graph, outputs=outputs))
    assert compiled_exactly(net, accelerator).commands.startswith(b"COP1")


def summing(dtype, p, q):
    a, b = (operand(i, dtype).rescale(ir.Rescale.by(f, INT32)) for i, f in enumerate((p, q)))
    net = Layers()
    body = (a + b).rescale(ir.Rescale.by(2.0 ** -np.ceil(np.log2(p + q)), dtype))
    net.case(ir.Map(body), *(net.input((1, 8, 8, 16), dtype) for _ in range(2)))
    return net


def test_small_unequal_factors_never_reach_the_fixed_factor_mode(tmp_path):
    """In that mode the hardware ignores the larger factor, and uses 2**19."""
    tosa = translate(legalize_for(U55, summing(INT8, 20001, 7001).graph))
    (tmp_path / "sum.tosa").write_bytes(tosa.flatbuffer)
    options = [f"--accelerator-config={U55}", "--verbose-register-command-stream"]
    command = [sys.executable, "-m", "ethosu.vela", "--output-format=raw", *options, "sum.tosa"]
    registers = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "IFM_SCALE_MODE_OPA_OPB_16" in registers
    assert "IFM_SCALE_MODE_OPA_32" not in registers
    assert "IFM_SCALE_MODE_OPB_32" not in registers
    compiled_exactly(summing(INT8, 20001, 7001), U55)


def refused_cases():
    net = Layers()
    tall = ir.Conv(np.ones((1, 65, 1, 1), INT8), np.zeros(1, np.int64), ir.Window((65, 1)))
    rescale = ir.Rescale.by([1e-9], INT16, wide=True)
    biased = ir.Conv(np.ones((1, 1, 1, 1), INT8), np.array([2**40]), ir.Window(), rescale=rescale)
    floating = ir.Map((operand(0, INT8).cast(FLOAT32) * 0.5).cast(INT8))
    square = net.input((1, 1, 1), INT16)
    yield U85, "float", floating, net.input((4,))
    yield U55, "16-bit activations", ir.MatMul(), square, square
    yield U55, "run time", ir.Gather(0), net.input((4,)), net.input((2,), INT32)
    yield U55, "height is 65", tall, net.input((1, 70, 1, 1))
    yield U55, "accumulator", biased, net.input((1, 1, 1, 1), INT16)


@pytest.mark.parametrize("case", list(refused_cases()), ids=lambda case: case[1])
def test_what_an_npu_lacks_is_refused_by_layer(case):
    accelerator, cause, op, *inputs = case
    graph = ir.Graph(list(map(ir.Port, dict.fromkeys(inputs))))
    graph.outputs = [ir.Port(graph.add(op, *inputs, layer="block.odd").output)]
    with pytest.raises(QuantportError, match=f"'block.odd'.*{cause}"):
        legalize_for(accelerator, graph)
