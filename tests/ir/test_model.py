"""An `ir.Model` as the source of an artifact. test_without_torch.py runs it on each target."""

from dataclasses import replace

import numpy as np
import pytest

import quantport as qp
from quantport import ir
from support.ir_models import IMAGES, classifier, expected

IMAGE = IMAGES[:1]


@pytest.fixture(scope="module")
def artifact():
    return qp.compile(classifier(), target="reference")


def test_wider_integers_are_narrowed(artifact):
    assert np.array_equal(artifact(IMAGE.astype(">i4"))[0], expected(IMAGE)[0])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda a: a(IMAGES), r"'image' has shape \(6, 3, 2, 2\)"),
        (lambda a: a(IMAGE + 0.5), "float32 values, but input 'image' takes int8"),
        (lambda a: a(IMAGE.astype(int) + 256), "int64 values, but input 'image' takes int8"),
        (lambda a: a([1]), "holds list; expected a NumPy array"),
        (lambda a: a(IMAGE, IMAGE), r"takes 1 inputs \(image\), not 2"),
        (lambda a: a(image=IMAGE), "takes no keywords"),
        (lambda a: a.verify(__file__), r"must be a \.npy or \.npz file"),
        (lambda a: a.verify(IMAGES, float_model="float.pt2"), "Omit float_model"),
        (lambda a: qp.compile(classifier(), target="onnx"), "'onnx' takes only PyTorch models"),
        (lambda a: qp.compile(classifier(), (IMAGE,), target="c"), "Omit example_inputs"),
    ],
)
def test_refusals(artifact, use, message):
    with pytest.raises(qp.QuantportError, match=message):
        use(artifact)


def test_a_malformed_graph_is_refused_by_layer():
    graph = classifier().graph
    with pytest.raises(qp.QuantportError, match=r"rule of the IR: .*'head'.*before it is read"):
        qp.compile(ir.Model(replace(graph, nodes=graph.nodes[1:])), target="c")


def test_the_report_skips_a_minor_layer_unless_it_takes_a_step():
    table = [
        ir.Layer("image", "input", (1, 3, 2, 2)),
        ir.Layer("stem", "CONV_2D", (1, 4, 2, 2), (0,), is_minor=True),
        ir.Layer("flat", "RESHAPE", (1, 16), (1,), is_minor=True),
        ir.Layer("head", "FULLY_CONNECTED", (1, 5), (2,)),
        ir.Layer("scores", "output", (1, 5), (3,)),
    ]
    graph = qp.compile(ir.Model(classifier().graph, table), target="reference").report().graph
    assert [(block.operation, block.reads) for block in graph] == [
        ("input", ()),
        ("CONV_2D", (0,)),
        ("FULLY_CONNECTED", (1,)),
        ("output", (2,)),
    ]


def test_state_carries_over_and_verify_starts_afresh():
    graph, x, total = ir.Graph(), ir.Tensor((1, 2), ir.INT32), ir.Tensor((1, 2), ir.INT32)
    y = ir.Builder(graph, "sum").map(lambda a, b: a + b, x, total)
    graph.inputs, graph.outputs = [ir.Port(x)], [ir.Port(y)]
    graph.states = [ir.State(total, y, np.zeros((1, 2), np.int32))]
    artifact, step = qp.compile(ir.Model(graph), target="reference"), np.array([[1, 2]])
    assert [artifact(step).tolist() for _ in range(2)] == [[[1, 2]], [[2, 4]]]
    assert artifact.verify([step, step]).ok
    assert artifact(step).tolist() == [[1, 2]]
    names = [block.name for block in artifact.report().graph]
    assert names == ["input_0", "state_0", "sum", "output_0"]
