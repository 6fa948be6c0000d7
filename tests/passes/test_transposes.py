"""`fold_transposes`, as IR before and after."""

import pytest

from quantport.passes.fusion import fold_transposes
from support.ir_text import check


def test_a_flatten_moves_into_the_weights_after_it():
    check(
        fold_transposes,
        """
        input %0: int8[2,2,3,4]
        %1: int8[2,4,2,3] = transpose(%0, order=(0, 3, 1, 2))  # 'flatten'
        %2: int8[1,1,2,24] = reshape(%1, shape=(1, 1, 2, 24))  # 'flatten'
        %3: int32[1,1,2,5] = conv(%2, weight=int8[5,1,1,24])  # 'fc'
        output %3
        """,
        """
        input %0: int8[2,2,3,4]
        %1: int8[1,1,2,24] = reshape(%0, shape=(1, 1, 2, 24))  # 'fc'
        %2: int32[1,1,2,5] = conv(%1, weight=int8[5,1,1,24])  # 'fc'
        output %2
        """,
    )


def test_an_unflatten_moves_into_the_weights_before_it():
    check(
        fold_transposes,
        """
        input %0: int8[1,1,2,5]
        %1: int8[1,1,2,24] = conv(%0, weight=int8[24,1,1,5], rescale=(dtype=int8))  # 'fc'
        %2: int8[2,4,2,3] = reshape(%1, shape=(2, 4, 2, 3))  # 'unflatten'
        %3: int8[2,2,3,4] = transpose(%2, order=(0, 2, 3, 1))  # 'conv'
        output %3
        """,
        """
        input %0: int8[1,1,2,5]
        %1: int8[1,1,2,24] = conv(%0, weight=int8[24,1,1,5], rescale=(dtype=int8))  # 'fc'
        %2: int8[2,2,3,4] = reshape(%1, shape=(2, 2, 3, 4))  # 'conv'
        output %2
        """,
    )


def test_a_transpose_that_mixes_rows_stays():
    check(
        fold_transposes,
        """
        input %0: int8[1,1,4,3]
        %1: int8[1,1,3,4] = transpose(%0, order=(0, 1, 3, 2))
        %2: int8[1,1,3,5] = conv(%1, weight=int8[5,1,1,4], rescale=(dtype=int8))
        %3: int8[1,1,5,3] = transpose(%2, order=(0, 1, 3, 2))
        output %3
        """,
    )


def test_a_transpose_with_another_reader_stays():
    check(
        fold_transposes,
        """
        input %0: int8[2,3]
        %1: int8[3,2] = transpose(%0, order=(1, 0))
        %2: int8[1,1,1,6] = reshape(%1, shape=(1, 1, 1, 6))
        %3: int32[1,1,1,4] = conv(%2, weight=int8[4,1,1,6])
        output %1
        output %3
        """,
    )


@pytest.mark.parametrize(
    ("dtype", "layer"),
    [
        ("float32", "float32[1,1,1,4] = conv(%2, weight=float32[4,1,1,6])"),
        ("int8", "int32[1,1,1,4] = conv(%2, weight=int8[4,1,1,3], groups=2)"),
        ("int8", "int32[1,1,1,4] = conv(%2, weight=int8[4,1,1,6], window=(stride=(2, 2)))"),
    ],
    ids=["float", "grouped", "strided"],
)
def test_only_an_int8_linear_layer_takes_a_transpose(dtype, layer):
    check(
        fold_transposes,
        f"""
        input %0: {dtype}[2,3]
        %1: {dtype}[3,2] = transpose(%0, order=(1, 0))
        %2: {dtype}[1,1,1,6] = reshape(%1, shape=(1, 1, 1, 6))
        %3: {layer}
        output %3
        """,
    )


def test_a_transpose_of_sums_that_are_not_requantized_stays():
    check(
        fold_transposes,
        """
        input %0: int8[1,1,1,5]
        %1: int32[1,1,1,6] = conv(%0, weight=int8[6,1,1,5])
        %2: int32[2,3] = reshape(%1, shape=(2, 3))
        %3: int32[3,2] = transpose(%2, order=(1, 0))
        output %3
        """,
    )
