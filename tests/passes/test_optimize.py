"""The passes together."""

# ruff: noqa: E501 (a line of IR is one node)

import cProfile

import numpy as np
import pytest

from quantport import ir
from quantport.passes import optimize
from quantport.passes.rewriting import remove_dead_nodes
from support.ir_text import check, parse


def test_a_lowered_classifier_is_left_with_its_two_layers():
    check(
        optimize,
        """
        input %0: int8[1,3,3,2]
        %1: int8[1,2,3,3] = transpose(%0, order=(0, 3, 1, 2))
        %2: int8[1,2,4,3] = pad(%1, padding=((0, 0), (0, 0), (1, 0), (0, 0)), value=0)
        %3: int8[1,4,3,2] = transpose(%2, order=(0, 2, 3, 1))
        %4: int8[1,4,3,5] = conv(%3, weight=int8[5,1,1,2], rescale=(dtype=int8))
        %5: int8[1,5,4,3] = transpose(%4, order=(0, 3, 1, 2))
        %6: int8[1,5,4,3] = map(%5, body={maximum($0, 0)})
        %7: int8[1,60] = reshape(%6, shape=(1, 60))
        %8: int8[1,1,1,60] = reshape(%7, shape=(1, 1, 1, 60))
        %9: int32[1,1,1,4] = conv(%8, weight=int8[4,1,1,60])
        output %9
        """,
        """
        input %0: int8[1,3,3,2]
        %1: int8[1,4,3,5] = conv(%0, weight=int8[5,1,1,2], window=(padding=((1, 0), (0, 0))), rescale=(dtype=int8, low=0, high=127))
        %2: int8[1,1,1,60] = reshape(%1, shape=(1, 1, 1, 60))
        %3: int32[1,1,1,4] = conv(%2, weight=int8[4,1,1,60])
        output %3
        """,
    )


def test_a_node_is_dead_unless_an_output_or_a_state_needs_it():
    check(
        remove_dead_nodes,
        """
        input %0: int8[4]
        state %1: int8[4] = int8[4]
        %2: int8[4] = map(%0, body={minimum($0, 0)})
        %3: int32[4] = map(%2, body={int32($0)})
        %4: int8[4] = map(%0, %1, body={maximum($0, $1)})
        update %1 = %4
        output %1
        """,
        """
        input %0: int8[4]
        state %1: int8[4] = int8[4]
        %2: int8[4] = map(%0, %1, body={maximum($0, $1)})
        update %1 = %2
        output %1
        """,
    )


LOOP = """
    input %0: int8[2]
    output %0
    """


def convolution(b, x):
    rescale = ir.Rescale.by([0.01] * 2, ir.INT8)
    conv = ir.Conv(
        np.ones((2, 1, 1, 2), np.int8), np.zeros(2, np.int64), ir.Window(), 1, 0, rescale
    )
    y = b.add(conv, b.transpose(b.reshape(x, (1, 2, 2, 1)), (0, 2, 3, 1)))
    return b.reshape(b.map(lambda y: y.maximum(0), b.transpose(y, (0, 3, 1, 2))), (2, 2))


def reshaped_maps(b, x):
    for shape in (4,), (2, 2):
        x = b.map(lambda y: y.maximum(0), b.reshape(x, shape))
    return x


def loop(b, x):
    return b.map(lambda y: y.maximum(0), b.add(ir.Scan(parse(LOOP), carried=0), x))


@pytest.mark.parametrize("layer", [convolution, reshaped_maps, loop])
def test_the_work_grows_linearly(layer):
    """Counts function calls, which unlike seconds are the same on every machine."""

    def calls(layers):
        x = ir.Tensor((2, 2), ir.INT8)
        b = ir.Builder(ir.Graph([ir.Port(x)]))
        for _ in range(layers):
            x = layer(b, x)
        b.graph.outputs = [ir.Port(x)]
        with cProfile.Profile() as profile:
            optimize(b.graph)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(72) < 3.3 * calls(24)
