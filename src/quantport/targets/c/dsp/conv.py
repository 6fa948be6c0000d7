"""Convolutions and dense layers, as a `Product`."""

from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.targets.c.dsp.finish import Finish
from quantport.targets.c.dsp.product import Product, Sums, Tile, best_tiles
from quantport.targets.c.epilogue import Epilogue, folded_bias
from quantport.targets.c.kernel import Code
from quantport.targets.c.patches import Patches
from quantport.targets.c.syntax import render
from quantport.targets.c.unit import Unit


def dense(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    """One row, which is multiplied where it lies."""
    x, epilogue = node.inputs[0], Epilogue.of_conv(op, node)
    finish = Finish.of(epilogue)
    if not finish or op.weight.shape != (node.output.size, 1, 1, x.size):
        return None
    if op.window.padding != ir.Window().padding:
        return None
    weights = op.weight.reshape(len(op.weight), -1)
    weights = np.pad(weights, ((0, 0), (0, -x.size % (4 // x.dtype.itemsize))))
    narrow = x.dtype == ir.INT8
    if narrow:
        weights = weights[:, _widened_order(weights.shape[1])]
    sums = _sums(op, node, epilogue)
    product = Product(weights.shape[1], len(weights), 0, node.output.nbytes, sums, finish, narrow)
    (tile,) = best_tiles(product, 1, 1)
    body = f"{product.routine(tile).define(unit, 'product')}(input, weights, output, 1);"
    return Code("dense", body, {"weights": _pack(op, epilogue, product, tile, weights)})


def patch_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    x, result = node.inputs[0], node.output
    if x.dtype == ir.FLOAT32:
        return None
    epilogue = Epilogue.of_conv(op, node)
    finish = Finish.of(epilogue)
    patches = Patches.of(op, node, ir.INT16, alignment=2)
    g = patches.geometry

    # Without a `Finish`, a strip's sums wait in the scratch for the epilogue in C.
    pending = 0 if finish else patches.outputs * epilogue.accumulator.itemsize
    output_pitch = pending or g.output_channels * result.dtype.itemsize
    sums = _sums(op, node, epilogue)
    product = Product(patches.depth, patches.outputs, 2 * patches.pitch, output_pitch, sums, finish)
    tiles = best_tiles(product, g.batch * g.y.outputs * op.groups, g.x.outputs)
    patches = patches.in_strips_of(tiles[0].pixels, pending)

    by_words = patches.channels * x.dtype.itemsize % 4 == 0
    order = _widened_order(patches.channels) if by_words and x.dtype == ir.INT8 else None
    weights = _pack(op, epilogue, product, tiles[0], patches.matrix(order))
    multiply = render(
        "dsp/multiply.c.j2",
        p=patches,
        product=product,
        epilogue=epilogue,
        tile=tiles[0].pixels,
        routines=[product.routine(tile).define(unit, "product") for tile in tiles],
        words_per_group=len(weights) // op.groups,
    )
    constants = {"weights": weights} | ({} if finish else epilogue.constants)
    gather = render("dsp/gather.c.j2", p=patches, x=x) if by_words else None
    code = patches.code("conv", multiply, constants, gather)
    return replace(code, scratch=code.scratch + pending * patches.pixels)


def _widened_order(count: int) -> np.ndarray:
    """SXTB16 takes the even bytes of a word, and then the odd ones."""
    return np.arange(count).reshape(-1, 4)[:, [0, 2, 1, 3]].ravel()


def _sums(op: ir.Conv, node: ir.Node, epilogue: Epilogue) -> Sums:
    if epilogue.accumulator != ir.INT32:
        return Sums.WIDE
    finish = Finish.of(epilogue)
    if not finish or not finish.scaled(8).fits:
        return Sums.SPLIT
    odd = np.arange(len(op.weight)) % (len(op.weight) // op.groups) % 2 == 1
    weights = op.weight[odd].reshape(-1, op.weight[0].size)
    up, down = (part.sum(axis=1) for part in (weights.clip(min=0), weights.clip(max=0)))
    low, high = (limit - op.zero_point for limit in ir.limits(node.inputs[0].dtype))
    extremes = op.bias[odd] + np.stack([up * high + down * low, up * low + down * high])
    # Stacked on a negative weight, -128 would not fit the halfword.
    fits = np.all(np.abs(extremes) < 2**23) and np.all(weights > -128)
    return Sums.STACKED if fits else Sums.SPLIT


def _pack(
    op: ir.Conv, epilogue: Epilogue, product: Product, tile: Tile, weights: np.ndarray
) -> np.ndarray:
    common, biases = epilogue.common if product.finish else None, folded_bias(op)
    groups = [
        product.pack(
            tile, weights[rows], biases[rows], common.multipliers[rows] if common else None
        )
        for rows in np.arange(len(weights)).reshape(op.groups, -1)
    ]
    return np.concatenate(groups)
