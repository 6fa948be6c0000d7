"""The Cortex-M0+ kernels against the interpreter: on a core, and as C under the sanitizers."""

import numpy as np
import pytest

from quantport import ir
from quantport.engines import start_core
from quantport.ir import INT8, INT16, INT32, UINT8
from quantport.targets.cores import CORES
from support.c_graphs import Layers, check, fallbacks, kernels, sanitized, strict

CORE = "cortex-m0plus"
HOST, M0 = sanitized(optimization="-O0"), strict(CORE)
SAME = ir.Window((3, 3), padding=((1, 1), (1, 1)))


def quick(module, calls):
    """For runs too long for the strict engine."""
    engine = start_core(module, CORES[CORE], "gcc", "-O1")
    return [engine.run(inputs) for inputs in calls]


def any_conv(net, x, outputs, window=None, groups=1):
    """Mostly int8 to int8, with rescales that need one to many pieces."""
    gains = [{"gain": gain, "clamp": net.pick(False, True)} for gain in (1, 1, 1, 4, 300, 1e-5)]
    others = [{"weights": (-128, 127)}, {"bias": 2**24}, {"rescaled": False}]
    others += [{"weights": (-8, 7)}] * 2
    other_type = {"dtype": net.pick(UINT8, INT16), "gain": 0.2}
    net.output(net.conv(x, outputs, window, groups, **net.pick(*gains, *others, other_type)))


def any_sum(net, multiplier=2**30, shift=10):
    terms = []
    for index in net.pick((0, 1), (1, 0)):
        factor = np.array(net.between(0, 2**21 - 1) << 10)
        widen = ir.Rescale(factor, np.array(shift), INT32, 0, *ir.limits(INT32))
        terms.append(ir.operand(index, INT8).rescale(widen, net.zero_point(INT8)))
    ends = net.pick((-128, 127), sorted(net.values(2, INT8).tolist()))
    narrow = np.array(multiplier), np.array(net.pick(50, 51)), INT8, net.zero_point(INT8)
    total = net.pick(terms[0] + terms[1], terms[0] - terms[1])
    return ir.Map(total.rescale(ir.Rescale(*narrow, *ends)))


@pytest.mark.quick("0", "1")
@pytest.mark.parametrize("seed", range(3))
def test_convolutions(seed):
    net = Layers(seed)
    for _ in range(20):
        groups, depth = net.pick(1, 1, 1, 2, 3), net.pick(1, 2, 3, 4, 5, 8, 13, 20, 36)
        shape = net.pick(1, 1, 2), net.between(1, 4), net.between(1, 7), groups * depth
        x = net.input(shape, net.pick(INT8, INT8, INT8, INT8, INT16))
        window = net.pick(ir.Window(), net.window(*shape[1:3]), net.window(*shape[1:3]))
        any_conv(net, x, groups * net.pick(1, 2, 3, 5, 9), window, groups)
    ran = kernels(check(net, CORE, HOST, M0, calls=1))
    assert ran["thumb1.paired"] > 6 and ran["thumb1.dense"] > 6
    assert set(ran) == {"thumb1.paired", "thumb1.dense", "thumb1.depthwise"}


@pytest.mark.parametrize("seed", range(2))
def test_depthwise(seed):
    net = Layers(seed)
    for _ in range(20):
        channels = net.pick(2, 3, 4, 5, 8)
        shape = net.pick(1, 1, 2), net.between(1, 6), net.pick(1, 2, 3, 5, 6, 7, 13), channels
        window = net.pick(SAME, *(net.window(*shape[1:3]) for _ in range(3)))
        x = net.input(shape, net.pick(INT8, INT8, INT8, INT16))
        any_conv(net, x, channels * net.pick(1, 1, 2, 3), window, channels)
    net.output(net.conv(net.input((1, 2, 22, 2)), 2, ir.Window((2, 15 + seed)), 2))
    assert kernels(check(net, CORE, HOST, M0, calls=1)) == {"thumb1.depthwise": 21}


def test_chains_whose_outputs_replace_their_inputs():
    """Large enough for several bands of rows, and for tiles that run both ways."""
    net = Layers()
    for _ in range(8):
        shape = net.pick(1, 1, 2), net.between(12, 20), net.pick(31, 45, 90), net.pick(3, 4, 5)
        x = net.input(shape, net.pick(INT8, INT8, INT16))
        for _ in range(2):
            channels, window = x.shape[3], net.window(*x.shape[1:3])
            x = net.conv(x, channels, net.pick(SAME, window), channels, gain=3)
            window = net.pick(SAME, ir.Window(), net.window(*x.shape[1:3]))
            groups = 2 - channels % 2
            x = net.conv(x, groups * net.pick(2, 3, 4), window, groups, gain=3)
        net.output(x)
    plan = (generated := check(net, CORE, quick, calls=1)).program.plan.arena
    steps = [x.node for x in generated.program.steps if x.choice.kernel == "thumb1.depthwise"]
    assert not fallbacks(generated)
    assert any(plan.offsets[node.output] == plan.offsets[node.inputs[0]] for node in steps)


def test_depthwise_does_not_overtake_its_input():
    """With so much padding on top it would, in place, although its output is no larger."""
    net = Layers()
    window = ir.Window((2, 1), (2, 1), padding=((12, 0), (0, 0)))
    net.output(net.conv(net.input((1, 12, 90, 4)), 4, window, 4))
    assert kernels(check(net, CORE, quick, calls=1)) == {"thumb1.depthwise": 1}


def test_dense_layers():
    net = Layers()
    for outputs in range(1, 26):
        x = net.input((1, 1, 1, net.pick(1, 3, 4, 7, 16, 33, 70)), net.pick(INT8, INT8, INT16))
        any_conv(net, x, outputs)
    net.output(net.conv(net.constant((1, 1, 1, 5), INT8), 3))
    assert kernels(check(net, CORE, HOST, M0)) == {"thumb1.dense": 26}


def test_matrix_products():
    net = Layers()
    for columns in 1, 3, 7, 8, 9, 16, 21:
        batch, rows, depth = net.pick(1, 2), net.between(2, 4), net.pick(1, 2, 5, 16, 35)
        rescale = net.pick(None, *(net.rescale(0.002, dtype) for dtype in (INT8, INT16)))
        op = ir.MatMul((net.zero_point(INT8), net.zero_point(INT8)), rescale)
        net.case(op, net.input((batch, rows, depth)), net.input((batch, depth, columns)))
    assert kernels(check(net, CORE, HOST, M0)) == {"thumb1.matmul": 7}


def test_pools():
    net = Layers()
    for kind in ("max", "sum") * 7:
        shape = net.pick(1, 2), net.between(2, 6), net.between(2, 6), net.pick(4, 8, 12, 5)
        window = net.window(*shape[1:3])
        factors = net.random.uniform(0.05, 0.3, net.pick((), (*window.output_size(*shape[1:3]), 1)))
        how = net.zero_point(INT8), net.pick(None, *[net.rescale(factors, INT8)] * 3)
        net.case(ir.Pool(kind, window, *how * (kind == "sum")), net.input(shape))
    for width in 257, 258:  # the most that half a word can add up, and one more
        x = net.input((1, 1, width, 4), bounds=(127, 127))
        net.case(ir.Pool("sum", ir.Window((1, width)), -128), x)
    generated = check(net, CORE, HOST, M0)
    assert kernels(generated)["thumb1.pool"] == 11
    assert all(x.output.shape[3] == 5 or x.inputs[0].shape[2] == 258 for x in fallbacks(generated))


def test_pairs_of_extreme_inputs_and_weights():
    """A gain of 1 around each sum shows any error in its last bit."""
    ends = np.int8([-128, -127, -1, 0, 1, 127])
    inputs = np.stack(np.meshgrid(ends, ends), axis=-1).reshape(1, 1, -1, 2).repeat(2, axis=3)
    net = Layers()
    x = net.input(inputs.shape)
    for pairs in inputs[0, 0, 1:], inputs[0, 0, :1]:  # the second is -128 twice
        sums = pairs.astype(int) @ inputs[0, 0].T
        weight = pairs.repeat(sums.shape[1], axis=0)[:, None, None]
        rescale = ir.Rescale.by(np.ones(sums.size), INT8)
        net.case(ir.Conv(weight, -sums.ravel(), ir.Window(), 1, 0, rescale), x)
    generated = check(net, CORE, quick, inputs=[[inputs]])
    assert kernels(generated) == {"thumb1.paired": 1, "thumb1.dense": 1}


def test_rescales_on_both_sides_of_their_steps():
    """Each channel's sums are 256 neighbours around a step: its first, its last, or any."""
    net = Layers()
    x = net.input((1, 1, 256, 1))
    for shift in (2, 9, 24, 25, 31, 33, 36, 37, 38, 39, 40, 41, 43, 46, 49, 52, 62):
        for low, high in (-128, 127), sorted(net.values(2, INT8).tolist()):
            zero_point = net.pick(low, low, net.between(-128, 127))
            multipliers = net.random.integers(2**28, 2**31, 24) >> max(31 - shift, 0)
            multipliers[:3] = 0, 2**31 - 1, 2**30
            shifts = np.maximum(shift - net.pick(0, net.random.integers(0, 3, 24)), np.full(24, 2))
            results = net.values(24, INT16, (low, high + 1)) - zero_point - 0.5
            steps = np.ldexp(results, shifts) / np.maximum(multipliers, 1)
            bias = np.clip(steps, -(2**29), 2**29).astype(np.int64) * (multipliers > 0)
            rescale = ir.Rescale(multipliers, shifts, INT8, zero_point, low, high)
            net.case(ir.Conv(np.ones((24, 1, 1, 1), INT8), bias, ir.Window(), 1, 0, rescale), x)
    ramp = np.arange(-128, 128, dtype=INT8).reshape(x.shape)
    assert kernels(check(net, CORE, quick, inputs=[[ramp]])) == {
        "thumb1.paired": 28,
        "thumb1.dense": 6,
    }


@pytest.mark.parametrize("pixels", [1, 7])
def test_4_bit_weights_take_half_the_flash(pixels):
    net = Layers()
    for outputs in 1, 2, 7, 8, 19:
        for zero_point in -128, 5:
            x = net.input((1, 1, pixels, net.between(200, 210)))
            net.output(net.conv(x, outputs, weights=(-8, 7), zero_point=zero_point))
    x = net.input((1, 1, pixels, 200))
    for end in -8, 7:
        weight, rescale = np.full((2, 1, 1, 200), end, INT8), ir.Rescale.by([2**-11] * 2, INT8)
        net.case(ir.Conv(weight, np.zeros(2, np.int64), ir.Window(), 1, 0, rescale), x)
    ends = [[np.full(x.shape, end, INT8) for x in net.ranges] for end in (-128, 127)]
    steps = check(net, CORE, quick, inputs=[net.draw(), *ends]).program.steps
    assert {x.choice.kernel for x in steps} == {"thumb1.dense" if pixels == 1 else "thumb1.paired"}
    assert sum(step.flash for step in steps) < 0.7 * sum(s.node.op.weight.size for s in steps)


def test_sums_and_differences():
    """Every pair of inputs, and then short tensors. Other forms go to the portable kernel."""
    net = Layers()
    a, b = net.input((256, 256)), net.input((256, 256))

    for _ in range(6):
        net.case(any_sum(net), a, b)
    grid = np.meshgrid(*[np.arange(-128, 128, dtype=INT8)] * 2)
    assert set(kernels(check(net, CORE, quick, inputs=[list(grid)]))) == {"thumb1.add"}

    net = Layers()
    for size in 1, 2, 3, 9, 250, 1001:
        net.case(any_sum(net), net.input((size,)), net.input((size,)))
    for form, size in ({"multiplier": 2**30 + 1}, 9), ({"shift": 25}, 9), ({}, 1):
        net.case(any_sum(net, **form), net.input((9,)), net.input((size,)))
    assert kernels(check(net, CORE, HOST, M0)) == {"thumb1.add": 6, "portable.map": 3}


def test_long_products_call_no_library():
    net = Layers()
    x, small = net.input((64,), INT32), net.input((64,), INT32, (-1, 1))
    a, b = ir.operand(0, INT32), ir.operand(1, INT32)
    for shift in 1, 2, 17, 31, 32, 33, 47, 62:
        other = net.input((64,), INT32, (1 - 2 ** min(shift - 1, 31), 2 ** min(shift - 1, 31) - 1))
        net.case(ir.Map(a.mul_shift(b, shift)), x, other)
        multiplier, shift = np.array(net.between(2**30, 2**31 - 1)), np.array(max(shift, 2))
        rescale = ir.Rescale(multiplier, shift, INT32, net.between(-9, 9), *ir.limits(INT32))
        for source in x, small:
            net.case(ir.Map(a.rescale(rescale)), source)
    for bias in 2**33, 2**46:
        net.output(net.conv(net.input((1, 1, 2, 3), INT16), 16, bias=bias))
    module = check(net, CORE, HOST, M0).module
    assert "__aeabi_lmul" not in start_core(module, CORES[CORE], "gcc").firmware.symbols


def test_strides_beyond_the_reach_of_an_offset():
    net = Layers()
    net.output(net.conv(net.input((1, 1, 5, 2100)), 5))
    net.output(net.conv(net.input((1, 1, 7, 2)), 1111))
    net.output(net.conv(net.input((1, 2, 7, 700)), 700, ir.Window((2, 2)), 700))
    net.output(net.conv(net.input((1, 3, 2200, 2)), 2, ir.Window((3, 3), (1, 150), (1, 170)), 2))
    for channels in 1, 3, 4:
        x = net.input((1, 6, 700, channels))
        net.output(net.conv(x, 2, ir.Window((5, 2), (1, 140), (1, 90))))
    net.output(net.conv(net.input((1, 140, 12, 16)), 2, ir.Window((140, 1))))  # a loop to a row
    assert kernels(check(net, CORE, quick, calls=1)) == {
        "thumb1.paired": 5,
        "thumb1.depthwise": 2,
        "thumb1.dense": 1,
    }


@pytest.mark.parametrize(
    ("compiler", "optimization"),
    [
        *((cc, f"-O{level}") for cc in ("gcc", "clang", "zig") for level in "0s23"),
        ("gcc", "-O2 -fno-omit-frame-pointer -DQUANTPORT_NO_ASM"),
    ],
)
def test_every_compiler_and_level(compiler, optimization):
    net = Layers()
    x = net.conv(net.input((1, 4, 5, 3)), 8, SAME, clamp=True)
    y = net.conv(net.conv(x, 8, SAME, groups=8), 8)
    x = net.add(ir.Pool("max", ir.Window((2, 2), (2, 2))), y)
    x = net.conv(net.conv(x, 3, SAME, dtype=INT16, gain=0.2), 4, dtype=INT8, bias=2**33)
    net.output(y, x, net.conv(net.add(ir.Reshape((1, 1, 1, x.size)), x), 11))
    net.case(ir.Pool("sum", SAME, 3, net.rescale(0.1, INT8)), y)
    net.case(ir.MatMul((1, -2)), net.input((1, 2, 3)), net.input((1, 3, 9)))
    net.case(any_sum(net), y, y)
    ran = {
        name.removeprefix("thumb1.")
        for name in kernels(check(net, CORE, strict(CORE, compiler, optimization), calls=1))
    }
    assert ran >= {"paired", "dense", "depthwise", "pool", "matmul", "add"}
