"""`fuse_elementwise`, as IR before and after."""

# ruff: noqa: E501 (a line of IR is one node)

import pytest

from quantport.passes import fusion
from quantport.passes.fusion import fuse_elementwise
from support.ir_text import check


def test_maps_share_a_loop_and_read_each_input_once():
    check(
        fuse_elementwise,
        """
        input %0: int8[2,5]
        input %1: int8[1,5]
        %2: int32[2,5] = map(%0, %1, body={add(int32($0), int32($1))})  # 'add'
        %3: int32[2,5] = map(%2, %0, body={mul($0, int32($1))})  # 'mul'
        %4: int32[2,5] = map(%3, body={maximum($0, 0)})  # 'relu'
        output %4
        """,
        """
        input %0: int8[2,5]
        input %1: int8[1,5]
        %2: int32[2,5] = map(%0, %1, body={maximum(mul(add(int32($0), int32($1)), int32($0)), 0)})  # 'add'
        output %2
        """,
    )


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ("1,3,3,2", "int8[1,3,3,2] = conv(%0, weight=int8[2,1,1,2]"),
        ("1,3,3,2", "int8[1,3,3,2] = pool(%0, kind='sum'"),
        ("2,3,3", "int8[2,3,3] = matmul(%0, %0"),
        ("9,1", "int8[9,1] = reduce(%0, kind='sum', axes=(1), body={int32($0)}"),
    ],
    ids=["conv", "pool", "matmul", "reduce"],
)
def test_a_clamp_narrows_the_requantization_before_it(shape, layer):
    check(
        fuse_elementwise,
        f"""
        input %0: int8[{shape}]
        %1: {layer}, rescale=(dtype=int8, low=-9, high=90))  # 'layer'
        %2: int8[{shape}] = map(%1, body={{minimum(maximum($0, -20), 6)}})  # 'clamp'
        output %2
        """,
        f"""
        input %0: int8[{shape}]
        %1: {layer}, rescale=(dtype=int8, low=-9, high=6))  # 'layer'
        output %1
        """,
    )


def test_a_map_moves_ahead_of_a_reshape_to_merge():
    check(
        fuse_elementwise,
        """
        input %0: int8[1,1,4,3]
        %1: int8[1,1,4,5] = conv(%0, weight=int8[5,1,1,3], rescale=(dtype=int8))  # 'fc'
        %2: int8[4,5] = reshape(%1, shape=(4, 5))  # 'fc'
        %3: int8[4,5] = map(%2, body={maximum($0, 0)})  # 'relu'
        output %3
        """,
        """
        input %0: int8[1,1,4,3]
        %1: int8[1,1,4,5] = conv(%0, weight=int8[5,1,1,3], rescale=(dtype=int8, low=0, high=127))  # 'fc'
        %2: int8[4,5] = reshape(%1, shape=(4, 5))  # 'relu'
        output %2
        """,
    )


def test_a_map_of_two_tensors_stays_behind_a_reshape():
    check(
        fuse_elementwise,
        """
        input %0: int8[6]
        input %1: int8[2,3]
        %2: int8[2,3] = reshape(%0, shape=(2, 3))
        %3: int8[2,3] = map(%2, %1, body={maximum($0, $1)})
        output %3
        """,
    )


def test_a_result_with_another_reader_is_not_computed_twice():
    check(
        fuse_elementwise,
        """
        input %0: int8[1,3,3,2]
        %1: int8[1,3,3,2] = conv(%0, weight=int8[2,1,1,2], rescale=(dtype=int8))
        %2: int8[1,3,3,2] = map(%1, body={maximum($0, 0)})
        %3: int32[1,3,3,2] = map(%2, body={int32($0)})
        output %1
        output %2
        output %3
        """,
    )


def test_a_result_that_is_broadcast_is_not_computed_twice():
    check(
        fuse_elementwise,
        """
        input %0: int8[1,5]
        input %1: int8[4,5]
        %2: int8[1,5] = map(%0, body={minimum($0, 50)})
        %3: int8[4,5] = map(%2, %1, body={maximum($0, $1)})
        output %3
        """,
    )


def test_only_a_clamp_merges_and_only_with_a_requantization():
    check(
        fuse_elementwise,
        """
        input %0: int8[1,3,3,2]
        %1: int8[1,3,3,2] = conv(%0, weight=int8[2,1,1,2], rescale=(dtype=int8))
        %2: int32[1,3,3,2] = map(%1, body={maximum(int32($0), 0)})
        %3: int32[1,3,3,2] = conv(%0, weight=int8[2,1,1,2])
        %4: int32[1,3,3,2] = map(%3, body={maximum($0, 0)})
        output %2
        output %4
        """,
    )


def test_a_body_grows_only_so_far(monkeypatch):
    monkeypatch.setattr(fusion, "LARGEST_BODY", 6)
    check(
        fuse_elementwise,
        """
        input %0: int32[8]
        %1: int32[8] = map(%0, body={add($0, 1)})
        %2: int32[8] = map(%1, body={mul($0, 2)})
        %3: int32[8] = map(%2, body={sub($0, 3)})
        output %3
        """,
        """
        input %0: int32[8]
        %1: int32[8] = map(%0, body={mul(add($0, 1), 2)})
        %2: int32[8] = map(%1, body={sub($0, 3)})
        output %2
        """,
    )


def test_a_map_crosses_only_so_many_reshapes(monkeypatch):
    monkeypatch.setattr(fusion, "MOST_RESHAPES", 1)
    check(
        fuse_elementwise,
        """
        input %0: int32[8]
        %1: int32[2,4] = reshape(%0, shape=(2, 4))
        %2: int32[4,2] = reshape(%1, shape=(4, 2))
        %3: int32[4,2] = map(%2, body={add($0, 1)})
        output %3
        """,
    )
