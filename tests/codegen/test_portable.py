"""Every operator and primitive in portable C, against the interpreter."""

import numpy as np
import pytest

from quantport import ir
from quantport.ir import FLOAT32, INT8, INT16, INT32, UINT8, operand
from support.c_cases import DTYPES, integer_expressions
from support.c_graphs import Layers, check, sanitized, strict

HOST, M0, M4 = sanitized(), strict("cortex-m0plus"), strict("cortex-m4")


@pytest.mark.parametrize("dtype", [INT8, INT16, FLOAT32], ids=str)
def test_convolutions(dtype):
    net = Layers()
    for _ in range(12):
        groups, depth = net.pick((1, 1), (1, 3), (1, 4), (2, 3), (3, 1), (4, 1))
        x = net.input((net.pick(1, 2), net.between(1, 6), net.between(1, 7), groups * depth), dtype)
        window = net.pick(ir.Window(), *(net.window(*x.shape[1:3]) for _ in range(4)))
        how = net.pick({}, {"clamp": True}, {"gain": 300}, {"rescaled": False}, {"dtype": INT16})
        net.output(net.conv(x, groups * net.between(1, 3), window, groups, **how))
    for pixels, depth in (1, 1), (1, 7), (3, 4), (3, 5):
        x = net.input((1, pixels, 1, depth), dtype)
        window = ir.Window((pixels, 1), padding=((pixels - 1, 0), (0, 0)))
        net.output(net.conv(x, 3, window, weights=(-8, 7), bias=50 * (depth % 2), zero_point=0))
    net.output(net.conv(net.input((1, 1, 1, 600), dtype), 3, weights=(100, 127)))
    net.output(net.conv(net.input((1, 1, 2, 600), dtype), 3, weights=(100, 127)))
    check(net, "c", HOST, M0 if dtype != FLOAT32 else M4)


def test_pools_and_matrix_products():
    net = Layers()
    for dtype in (INT8, INT16, FLOAT32):
        for per_pixel in (False, True, None):
            x = net.input((2, net.between(2, 6), net.between(2, 6), 3), dtype)
            net.case(ir.Pool("max", net.window(*x.shape[1:3])), x)
            for window in (net.window(*x.shape[1:3]), ir.Window()):
                shape = (*window.output_size(*x.shape[1:3]), 1) if per_pixel else ()
                rescale = None
                if dtype != FLOAT32 and per_pixel is not None:
                    rescale = net.rescale(net.random.uniform(0.05, 0.6, shape), dtype)
                net.case(ir.Pool("sum", window, net.zero_point(dtype), rescale), x)
        a, b = net.input((2, 3, 7), dtype), net.input((2, 7, 5), dtype)
        factor = 0.2 / ir.limits(dtype)[1] if dtype != FLOAT32 else None
        rescale = factor and net.rescale(factor, dtype, wide=dtype == INT16)
        net.case(ir.MatMul((net.zero_point(dtype), net.zero_point(dtype)), rescale), a, b)
    net.case(ir.MatMul((-128, 127)), net.input((1, 2, 9)), net.constant((1, 9, 4), INT8))
    check(net, "c", HOST, M4)


def test_movement():
    net = Layers()
    for dtype in DTYPES:
        for shape in [(3, 4, 8), (5, 1, 3), (9, 10, 6)][: 3 if dtype == INT8 else 2]:
            x = net.input(shape, dtype)
            net.case(ir.Transpose(tuple(net.random.permutation(3).tolist())), x)
            net.case(ir.Slice((range(1, 3), range(0, shape[1], 2), range(shape[2]))), x)
            net.case(ir.Slice((range(2, 3), range(shape[1]), range(1, 3))), x)
            net.case(ir.Pad(((1, 0), (0, 2), net.pick((0, 0), (4, 4), (1, 2))), 7), x)
            net.case(ir.Concat(net.between(0, 2)), x, net.constant(shape, dtype), x)
            net.case(ir.Gather(net.between(0, 2)), x, net.input((4,), INT32, (-2, 9)))
    net.case(ir.Pad(((1, 1),), -np.inf), net.input((2,), FLOAT32))
    net.case(ir.Gather(1), net.input((4, 4)), net.input((4,), INT32))
    net.case(ir.Gather(1), net.input((4, 1)), net.input((1,), INT32))
    check(net, "c", HOST, M0)


def test_integer_primitives():
    net = Layers()
    for body, *operands in integer_expressions(net):
        net.case(ir.Map(body), *(net.input((61,), *kind) for kind in operands))
    check(net, "c", HOST, M0, M4, sanitized("clang"))


def test_every_kind_of_rescale():
    net = Layers()
    inputs = {dtype: net.input((40,), dtype) for dtype in DTYPES[:-1]}
    for _ in range(150):
        source, result = net.pick(*inputs), net.pick(*inputs)
        multiplier = net.pick(0, 1, 2**30, 2**31 - 1, net.between(1, 2**31 - 1), 12345 << 12)
        shift = net.pick(2, 12, 30, 31, 32, 33, 40, 54, 62, net.between(2, 62))
        least, most = ir.limits(result)
        bounds = net.pick((least, most), (least // 3 + 1, most // 3))
        zero_point = net.pick(0, least, most, 3)
        rescale = ir.Rescale(np.array(multiplier), np.array(shift), result, zero_point, *bounds)
        centre = net.between(*ir.limits(source)) if source.itemsize == 1 else 0
        net.case(ir.Map(operand(0, source).rescale(rescale, centre)), inputs[source])
    check(net, "c", HOST, M4)


def test_a_factor_for_each_channel():
    """Factors near each other, and far apart, on sums with room to spare and with none."""
    net = Layers()
    x = net.input((1, 1, 9, 3))
    for low, high in (-14, -3), (-4, 2), (1, 5), (-30, 8):
        for dtype, bias in (INT8, 9), (INT32, 9), (INT32, 2**25), (INT16, 2**30):
            weight = net.values((6, 1, 1, 3), INT8, (-9, 9))
            rescale = net.rescale(2 ** net.random.uniform(low, high, 6), dtype)
            biases = net.random.integers(-bias, bias, 6)
            net.case(ir.Conv(weight, biases, ir.Window(), 1, 3, rescale), x)
    assert "lifts[" in check(net, "c", HOST, M4).module.source


def test_float_primitives_keep_every_bit():
    net = Layers()
    a, b = operand(0, FLOAT32), operand(1, FLOAT32)
    x, y = net.input((64,), FLOAT32), net.input((64,), FLOAT32)
    for body in (a * b + a, a - b * b, a / b, a / 4.0 + b, a.minimum(b), a.maximum(b)):
        net.case(ir.Map(body), x, y)
    net.case(ir.Map(a.minimum(float("inf")) * -0.1 - -0.0), x)
    net.case(ir.Map((a.bitcast() >> 1).bitcast()), x)
    net.case(ir.Map(a.maximum(-2e9).minimum(2e9).cast(INT32)), x)
    net.case(ir.Map(a.maximum(-128).minimum(127).cast(INT8).cast(FLOAT32)), x)
    net.case(ir.Map(operand(0, INT32).cast(FLOAT32)), net.input((64,), INT32))
    for kind in ("max", "argmax"):
        net.case(ir.Reduce(kind, (1,), a), net.add(ir.Reshape((16, 4)), x))
    net.case(ir.Pool("max", ir.Window((2, 2))), net.add(ir.Reshape((1, 8, 8, 1)), x))
    special = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 0.5, -0.5, 1.5, 2.5, -3.5, 8388607.5])
    net.case(ir.Map(a + b), x, ir.Tensor.constant(np.resize(special, 64)))
    plain, odd = net.draw(), net.draw()
    odd[:2] = net.random.choice(special, (2, 64))
    fusing = strict("cortex-m4", optimization="-O2 -ffp-contract=fast")
    fusing_clang = strict("cortex-m4", "clang", "-O2 -ffp-contract=fast")
    check(net, "c", HOST, M0, fusing, fusing_clang, inputs=[plain, odd])


def test_broadcasts_and_reductions():
    net = Layers()
    for _ in range(12):
        domain = [net.pick(1, 2, 3, 9, 13) for _ in range(3)]
        dtype = net.pick(INT8, UINT8, INT16, FLOAT32)
        x, y = (net.input([net.pick(n, n, 1) for n in domain], dtype) for _ in range(2))
        a, b = (operand(i, dtype).cast(FLOAT32 if dtype == FLOAT32 else INT32) for i in range(2))
        axes = net.pick((0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2))
        rescale = None if dtype == FLOAT32 else net.pick(None, net.rescale(0.01, INT8))
        net.case(ir.Reduce("sum", axes, a - b, rescale), x, y)
        net.case(ir.Reduce("max", axes, operand(0, dtype)), x)
        net.case(ir.Reduce("argmax", axes[:1], a.minimum(b)), x, y)
        net.case(ir.Map(a * 3 + b), x, y)
    net.case(ir.Map(operand(0, INT8).cast(INT32) + 1), net.input(()))
    check(net, "c", HOST, M4)
