"""`choose_layouts`, as IR before and after."""

from quantport.passes.layout import choose_layouts
from support.ir_text import check


def test_only_the_ends_of_a_channels_first_model_are_transposed():
    check(
        choose_layouts,
        """
        input %0: int8[1,2,3,4]
        %1: int8[1,3,4,2] = transpose(%0, order=(0, 2, 3, 1))  # 'a'
        %2: int8[1,3,4,5] = conv(%1, weight=int8[5,1,1,2], rescale=(dtype=int8))  # 'a'
        %3: int8[1,5,3,4] = transpose(%2, order=(0, 3, 1, 2))  # 'a'
        %4: int8[1,3,4,5] = transpose(%3, order=(0, 2, 3, 1))  # 'b'
        %5: int8[1,2,3,5] = pool(%4, kind='max', window=(kernel=(2, 2)))  # 'b'
        %6: int8[1,5,2,3] = transpose(%5, order=(0, 3, 1, 2))  # 'b'
        output %6
        """,
        """
        input %0: int8[1,2,3,4]
        %1: int8[1,3,4,2] = transpose(%0, order=(0, 2, 3, 1))  # 'a'
        %2: int8[1,3,4,5] = conv(%1, weight=int8[5,1,1,2], rescale=(dtype=int8))  # 'a'
        %3: int8[1,2,3,5] = pool(%2, kind='max', window=(kernel=(2, 2)))  # 'b'
        %4: int8[1,5,2,3] = transpose(%3, order=(0, 3, 1, 2))  # 'b'
        output %4
        """,
    )


def test_operators_that_work_in_any_order_follow_their_input():
    check(
        choose_layouts,
        """
        input %0: int8[2,3,4]
        input %1: int32[5]
        %2: int8[4,2,3] = transpose(%0, order=(2, 0, 1))
        %3: int8[4,2,3] = map(%2, int8[4,1,3], body={maximum($0, $1)})
        %4: int8[5,2,3] = pad(%3, padding=((1, 0), (0, 0), (0, 0)), value=7)
        %5: int8[5,2,2] = slice(%4, ranges=(range(0, 5), range(0, 2), range(1, 3)))
        %6: int8[5,4,2] = concat(%5, %5, axis=1)
        %7: int8[5,5,2] = gather(%6, %1, axis=1)
        %8: int32[5,5,1] = reduce(%7, kind='sum', axes=(2), body={int32($0)})
        %9: int32[5,1,5] = transpose(%8, order=(1, 2, 0))
        output %9
        """,
        """
        input %0: int8[2,3,4]
        input %1: int32[5]
        %2: int8[2,3,4] = map(%0, int8[1,3,4], body={maximum($0, $1)})
        %3: int8[2,3,5] = pad(%2, padding=((0, 0), (0, 0), (1, 0)), value=7)
        %4: int8[2,2,5] = slice(%3, ranges=(range(0, 2), range(1, 3), range(0, 5)))
        %5: int8[4,2,5] = concat(%4, %4, axis=0)
        %6: int8[5,2,5] = gather(%5, %1, axis=0)
        %7: int32[5,1,5] = reduce(%6, kind='sum', axes=(1), body={int32($0)})
        output %7
        """,
    )


def test_of_two_orders_the_one_that_moves_fewer_bytes_wins():
    check(
        choose_layouts,
        """
        input %0: int8[2,3]
        input %1: int32[3,2]
        %2: int32[2,3] = transpose(%1, order=(1, 0))
        %3: int32[2,3] = map(%0, %2, body={add(int32($0), $1)})
        %4: int32[3,2] = transpose(%3, order=(1, 0))
        output %4
        """,
        """
        input %0: int8[2,3]
        input %1: int32[3,2]
        %2: int8[3,2] = transpose(%0, order=(1, 0))
        %3: int32[3,2] = map(%2, %1, body={add(int32($0), $1)})
        output %3
        """,
    )


def test_no_transpose_is_made_twice():
    check(
        choose_layouts,
        """
        input %0: int8[1,2,3]
        %1: int8[1,3,2] = transpose(%0, order=(0, 2, 1))
        %2: int32[1,2,2] = matmul(%0, %1)
        %3: int8[1,3,2] = transpose(%0, order=(0, 2, 1))
        %4: int32[1,3,3] = matmul(%3, %0)
        output %2
        output %4
        """,
        """
        input %0: int8[1,2,3]
        %1: int8[1,3,2] = transpose(%0, order=(0, 2, 1))
        %2: int32[1,2,2] = matmul(%0, %1)
        %3: int32[1,3,3] = matmul(%1, %0)
        output %2
        output %3
        """,
    )


def test_tokens_made_of_pixels_need_no_transpose():
    check(
        choose_layouts,
        """
        input %0: int8[1,2,3,4]
        %1: int8[1,4,2,3] = transpose(%0, order=(0, 3, 1, 2))
        %2: int8[1,4,6] = reshape(%1, shape=(1, 4, 6))
        %3: int8[1,6,4] = transpose(%2, order=(0, 2, 1))
        output %3
        """,
        """
        input %0: int8[1,2,3,4]
        %1: int8[1,6,4] = reshape(%0, shape=(1, 6, 4))
        output %1
        """,
    )


def test_moving_an_axis_of_size_one_is_a_reshape_and_reshapes_merge():
    check(
        choose_layouts,
        """
        input %0: int8[6]
        %1: int8[2,1,3] = reshape(%0, shape=(2, 1, 3))
        %2: int8[1,2,3] = transpose(%1, order=(1, 0, 2))
        output %2
        """,
        """
        input %0: int8[6]
        %1: int8[1,2,3] = reshape(%0, shape=(1, 2, 3))
        output %1
        """,
    )


def test_a_reshape_that_merges_axes_stored_apart_needs_the_transpose():
    check(
        choose_layouts,
        """
        input %0: int8[2,3]
        %1: int8[3,2] = transpose(%0, order=(1, 0))
        %2: int8[6] = reshape(%1, shape=(6))
        output %2
        """,
    )


def test_a_float_sum_over_several_axes_keeps_its_order():
    check(
        choose_layouts,
        """
        input %0: float32[2,3,4]
        %1: float32[2,4,3] = transpose(%0, order=(0, 2, 1))
        %2: float32[2,1,1] = reduce(%1, kind='sum', axes=(1, 2), body={$0})
        output %2
        """,
    )


def test_a_state_keeps_its_order():
    check(
        choose_layouts,
        """
        input %0: int8[3,2]
        state %1: int8[2,3] = int8[2,3]
        %2: int8[2,3] = transpose(%0, order=(1, 0))
        %3: int8[2,3] = map(%2, body={maximum($0, 0)})
        update %1 = %3
        output %1
        """,
        """
        input %0: int8[3,2]
        state %1: int8[2,3] = int8[2,3]
        %2: int8[3,2] = map(%0, body={maximum($0, 0)})
        %3: int8[2,3] = transpose(%2, order=(1, 0))
        update %1 = %3
        output %1
        """,
    )
