"""Convolutions and dense layers: three ways to feed the GEMM of gemm.py."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.im2col import Im2col
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.kernels.dsp.gemm import BYTES, NIBBLES, STACKED, DspGemm, TunedGemm
from quantport.codegen.kernels.dsp.requantize import DspRequantizer
from quantport.codegen.rows import Rows
from quantport.codegen.syntax import ctype, macros
from quantport.codegen.unit import Unit
from quantport.codegen.windows import Geometry

_WORTH_A_LAST_BIAS = 16  # taps, from which stacking saves more than that addition costs
_WORTH_WIDENING = 9  # output channels, from which an int16 copy of the input repays itself
_STRIP_BYTES = 256  # of output for each call. The output keeps this far from the input.


def dense(op: ir.Conv, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    """A single row needs no im2col: the GEMM reads the input itself."""
    x, result, epilogue = node.inputs[0], node.output, Epilogue.of_conv(op, node)
    one_row = op.weight.shape == (result.size, 1, 1, x.size) and not np.any(op.window.padding)
    if x.dtype == ir.FLOAT32 or not one_row or terms.shared:
        return
    gemm = replace(_gemm(op, node, terms), narrow=x.dtype == ir.INT8)
    weights = np.pad(op.weight[:, 0, 0], ((0, 0), (0, -x.size % gemm.taps)))
    depth = weights.shape[1]
    if depth * x.dtype.itemsize >= x.nbytes + 4:  # it would read past the input
        return
    tuned = TunedGemm.of(replace(gemm, depth=depth), 1, 1, terms.prices)

    def emit(unit: Unit, rows: Rows) -> str:
        lines = [
            "const int count = 1, group = 0;",
            f"const {ctype(x.dtype)} *patches = input;",
            f"{ctype(result.dtype)} *to = output;",
            tuned.call(unit, 1, epilogue, 0, weights="weights"),
        ]
        return "\n".join(lines)

    weights = weights[:, _widened_order(depth)] if gemm.narrow else weights
    constants = _constants(op, tuned, epilogue, weights)
    yield Candidate("dsp.dense", "dense", tuned.cost, emit, constants, gemm.buffer)


def pointwise(op: ir.Conv, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    """The GEMM reads the input itself if its pixels are whole words, and not worth widening."""
    x, g, epilogue = node.inputs[0], Geometry.of(node), Epilogue.of_conv(op, node)
    if x.dtype == ir.FLOAT32 or op.window != ir.Window() or op.groups > 1 or terms.shared:
        return
    if x.dtype == ir.INT8 and g.output_channels >= _WORTH_WIDENING:
        return
    gemm = replace(_gemm(op, node, terms), narrow=x.dtype == ir.INT8)
    if g.channels % gemm.taps:
        return
    gemm = replace(gemm, depth=g.channels, pitch=g.channels * x.dtype.itemsize)
    tuned = TunedGemm.of(gemm, 1, g.pixels, terms.prices)
    strip = tuned.tile.pixels * max(_STRIP_BYTES // (tuned.tile.pixels * gemm.output_pitch), 1)

    def emit(unit: Unit, rows: Rows) -> str:
        multiply = tuned.call(unit, g.crop(rows).pixels, epilogue, 0, weights="weights")
        return macros("dsp/conv.c.j2").pointwise(g.crop(rows), strip, multiply)

    weights = op.weight[:, 0, 0, _widened_order(g.channels) if gemm.narrow else slice(None)]
    constants, scratch = _constants(op, tuned, epilogue, weights), gemm.buffer * strip
    yield Candidate(
        "dsp.pointwise", "conv", tuned.cost, emit, constants, scratch, g.overlaps(strip)
    )


def im2col(op: ir.Conv, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    """Widens a strip of patches to int16 once, for all output channels."""
    x, g, epilogue = node.inputs[0], Geometry.of(node), Epilogue.of_conv(op, node)
    if x.dtype == ir.FLOAT32:
        return
    gemm = _gemm(op, node, terms)
    layout = Im2col.of(op, node, terms, ir.INT16, alignment=gemm.taps)
    gemm = replace(gemm, depth=layout.depth, pitch=2 * layout.pitch)
    tuned = TunedGemm.of(gemm, g.batch * g.y.outputs * op.groups, g.x.outputs, terms.prices)

    words, partial_word = divmod(layout.channels * x.dtype.itemsize, 4)
    widened = x.dtype == ir.INT8 and not partial_word
    weights = layout.matrix(_widened_order(layout.channels) if widened else None)
    constants = _constants(op, tuned, epilogue, weights)
    arrays = {
        name: f"{name} + group * {constants[name].size // op.groups}"
        for name in constants.keys() & {"weights", "parameters", "biases"}
    }

    def emit(strip: Im2col, unit: Unit, rows: Rows) -> str:
        c = macros("dsp/conv.c.j2")
        gather = (
            c.gather_elements(strip.channels) if partial_word else c.gather_words(words, widened)
        )
        multiply = tuned.call(unit, g.crop(rows).x.outputs, epilogue, strip.nbytes, **arrays)
        return strip.loops(rows, multiply, gather)

    for strip in layout.strips(tuned.tile.pixels, gemm.buffer):
        yield Candidate(
            "dsp.im2col",
            "conv",
            tuned.cost + strip.cost,
            partial(emit, strip),
            constants,
            strip.nbytes + gemm.buffer * strip.pixels,
            strip.overlaps,
            gemm.weight_at("(k / 4 * 4 + k % 2 * 2 + k / 2 % 2)" if widened else "k"),
        )


def _widened_order(count: int) -> np.ndarray:
    """SXTB16 takes the even bytes of a word, and then the odd ones."""
    return np.arange(count).reshape(-1, 4)[:, [0, 2, 1, 3]].ravel()


def _gemm(op: ir.Conv, node: ir.Node, terms: Terms) -> DspGemm:
    """With the smallest and fastest packing whose sums cannot overflow, but no depth yet."""
    epilogue, biases = Epilogue.of_conv(op, node), folded_bias(op)
    requantizer, channels = DspRequantizer.of_conv(op, node), len(op.weight) // op.groups
    wide = epilogue.accumulator != ir.INT32
    buffered = not requantizer and (wide or op.rescale is not None)
    gemm = DspGemm(channels, len(op.weight), BYTES, None, requantizer, buffered, wide, terms.shared)
    first, last = (replace(gemm, bias=x if biases.any() else None) for x in ("first", "last"))
    if wide:
        return gemm if terms.shared else first  # the epilogue adds the biases of shared weights

    weights = op.weight.reshape(len(op.weight), -1)
    up, down = (part.sum(axis=1) for part in (weights.clip(min=0), weights.clip(max=0)))
    low, high = ir.limits(node.inputs[0].dtype)
    extremes = np.stack([up * high + down * low, up * low + down * high])
    if terms.in_nibbles(weights) and np.abs(extremes).max() < 2**27:
        return replace(last, packing=NIBBLES)

    odd = np.arange(len(weights)) % channels % 2 == 1
    if not terms.indexed and not np.any(weights[odd] == -128):
        scalable = requantizer and not requantizer.own_shifts and requantizer.scaled(8).fits
        if scalable and not terms.shared and np.all(np.abs(extremes + biases)[:, odd] < 2**23):
            return replace(first, packing=STACKED)
        if weights.shape[1] >= _WORTH_A_LAST_BIAS and np.all(np.abs(extremes)[:, odd] < 2**23):
            return replace(last, packing=STACKED)
    return last if terms.shared else first


def _constants(
    op: ir.Conv, tuned: TunedGemm, epilogue: Epilogue, weights: np.ndarray
) -> dict[str, np.ndarray]:
    gemm, biases = tuned.gemm, folded_bias(op)
    factors = np.empty((len(weights), 0), "<u4")
    if gemm.requantizer:
        factors = gemm.requantizer.table(epilogue, len(weights))
    groups = [
        gemm.pack(tuned.tile, weights[rows], biases[rows], factors[rows])
        for rows in np.arange(len(weights)).reshape(op.groups, -1)
    ]
    streams, parameters = map(np.concatenate, zip(*groups, strict=True))
    constants = {"weights": streams, "parameters": parameters}
    constants |= {"biases": biases} if gemm.wide and gemm.shared else {}
    constants |= epilogue.constants if gemm.buffered else {}
    return {name: data for name, data in constants.items() if data.size}
