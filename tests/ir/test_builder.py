"""The builder, read as the IR that it writes."""

import numpy as np
import pytest

from quantport import ir


def start(*shapes, builder=ir.Builder):
    inputs = [ir.Tensor(shape, ir.INT32) for shape in shapes]
    return builder(ir.Graph(list(map(ir.Port, inputs))), "fc"), *inputs


def constant(*values):
    return ir.Tensor.constant(np.array(values, np.int32))


def nodes(b):
    ir.verify(b.graph)
    return ir.to_text(b.graph).splitlines()[len(b.graph.inputs) :]


def test_constants_are_folded():
    (b,) = start()
    joined = b.concat([constant(1, 2), constant(3, 4)], 0)
    square = b.transpose(b.reshape(joined, (2, 2)), (1, 0))
    shifted = b.map(lambda x, y: x + y, square, constant(10, 20))
    assert shifted.data.tolist() == [[11, 23], [12, 24]]
    assert b.reduce("sum", [-1], lambda x: x * 2, shifted).data.tolist() == [[68], [72]]
    assert ir.Operands().map(b, ir.literal(3, ir.INT32) + 4).data == 7
    assert nodes(b) == []


def test_what_changes_nothing_adds_no_node():
    b, x = start((2, 3))
    assert b.reshape(x, [2, 3]) is x and b.concat([x], 1) is x
    assert nodes(b) == []


def test_negative_axes_count_from_the_end():
    b, x = start((2, 3))
    b.reduce("max", [-1, 0], lambda x: x, b.concat([x, x], -1))
    assert nodes(b) == [
        "%1: int32[2,6] = concat(%0, %0, axis=1)  # 'fc'",
        "%2: int32[1,1] = reduce(%1, kind='max', axes=(0, 1), body={$0})  # 'fc'",
    ]


def test_a_map_broadcasts_and_reads_each_tensor_that_it_needs_once():
    b, x, row, ignored = start((2, 3), (3,), (2, 3))
    b.map(lambda _, x, row, again, k: x * row + again * k, ignored, x, row, x, constant(5))
    assert nodes(b) == [
        "%3: int32[1,3] = reshape(%1, shape=(1, 3))  # 'fc'",
        "%4: int32[2,3] = map(%0, %3, body={add(mul($0, $1), mul($0, 5))})  # 'fc'",
    ]


def test_operands_are_collected_piece_by_piece():
    b, x = start((2,))
    operands = ir.Operands()
    product = operands.read(x) * operands.constant(np.array([1.0, 2.0]), ir.INT32)
    operands.map(b, product + operands.read(x))
    assert nodes(b) == ["%1: int32[2] = map(%0, [1, 2], body={add(mul($0, $1), $0)})  # 'fc'"]


def test_a_subclass_words_the_error():
    class Refusing(ir.Builder):
        def emit(self, op, *inputs):
            try:
                return super().emit(op, *inputs)
            except ir.InvalidGraph as error:
                raise ValueError(f"{self.layer}: {error}") from None

    b, x = start((2, 3), builder=Refusing)
    with pytest.raises(ValueError, match="fc: a reshape keeps the size"):
        b.reshape(x, (5,))
    assert nodes(b) == []
