"""A vector times a matrix: dense layers, and the convolutions that cannot use pairs.

No weight is used twice, so none is unpacked. A word holds the weights of four outputs, offset by
128. Sum `i` takes `x * (word >> 8 * i)`, and so exceeds output `i` by 256 times sum `i + 1`, which
is taken off at the end. All of it holds modulo 2**32, so overflow on the way does no harm.
"""

import numpy as np

from quantport import ir
from quantport.targets.c.epilogue import Epilogue, folded_bias
from quantport.targets.c.kernel import Code
from quantport.targets.c.loops import WORTH_UNROLLING, View, nest
from quantport.targets.c.patches import Patches
from quantport.targets.c.syntax import render
from quantport.targets.c.thumb1.routine import HIGH, Pointer, Routine
from quantport.targets.c.unit import Unit
from quantport.targets.c.windows import Geometry

_SUMS = ("r6", "r7", *HIGH)
_TILE = len(_SUMS)
_OFFSET = 128


def dense(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    g, epilogue = Geometry.of(op.window, node), Epilogue.of_conv(op, node)
    if epilogue.accumulator != ir.INT32 or 1 < op.groups == g.channels:
        return None
    direct = op.window.kernel == (1, 1) and not (g.y.padded or g.x.padded)
    patches = Patches.of(op, node, g.input.dtype)
    matrix = patches.matrix()
    outputs, depth = patches.outputs, patches.depth
    # An input that cannot be negative is most often a ReLU's, and so half of it is zeros.
    sparse = op.zero_point == -128

    routines = {}
    for count, calls in (_TILE, outputs // _TILE), (outputs % _TILE, 1):
        if count and calls:
            options = (_sums(g.input.dtype, depth, count, sparse, n) for n in (1, 2, 4, 8))
            best = min(options, key=lambda r: r.cost(calls * op.groups * g.pixels))
            routines[count] = best.define(unit, "sums")
    weights = np.stack([_packed(rows) for rows in np.split(matrix, op.groups)])
    biases = op.bias - _OFFSET * 128 * depth if sparse else folded_bias(op)
    constants = {"weights": weights, **epilogue.constants}
    if biases.any():
        constants["biases"] = biases.astype(np.uint32)
    unroll = depth * op.groups * g.pixels >= WORTH_UNROLLING // 4
    total = nest((depth,), [View("vector", (1,))], _add_up, index="k", unroll=unroll)
    values = {"op": op, "g": g, "p": patches, "tile": _TILE, "constants": constants}
    values |= {"epilogue": epilogue, "routines": routines, "total": total, "direct": direct}
    name = "dense" if op.weight.shape[1:] == (1, 1, g.input.size) else "conv"
    if direct:
        return Code(name, render("thumb1/dense.c.j2", **values), constants, overlaps=g.overlaps())
    return patches.in_strips_of(1).code(name, render("thumb1/dense.c.j2", **values), constants)


def _add_up(views: list[View]) -> str:
    return f"excess += (uint32_t){views[0]};"


def _packed(rows: np.ndarray) -> np.ndarray:
    """Tile by tile, with the weights that one input meets side by side."""
    tiles = [rows[first : first + _TILE].T.ravel() for first in range(0, len(rows), _TILE)]
    return np.concatenate([*tiles, np.zeros(-rows.size % 4, np.int8)]).view(np.uint8) ^ _OFFSET


def _sums(dtype: np.dtype, depth: int, count: int, sparse: bool, unroll: int) -> Routine:
    """Takes the vector, a tile's weights, and where to store its `count` sums."""
    r, sums = Routine(), _SUMS[:count]
    vector, weights, x, t, word, other = Pointer("r0"), Pointer("r1"), "r2", "r3", "r4", "r5"
    output = r.save("r2")
    r("MOVS", t, 0)
    for total in sums:
        r("MOV", total, t)
    if sparse:
        r("MOVS", other, 128)

    def multiply(factor: str, total: str) -> None:
        r("MULS", factor, x)
        r("ADD", total, factor)

    def multiply_four(word: str, totals: tuple[str, ...]) -> None:
        for index in 3, 2, 1:
            r("LSRS", t, word, 8 * index)
            multiply(t, totals[index])
        multiply(word, totals[0])

    for _ in r.repeat(depth, unroll, vector, dtype.itemsize, t, weights):
        skip = r.label()
        if weights.lead + count > 32 and count < _TILE:
            r.settle(weights, t)  # before the branch, so that both ways agree
        if sparse:
            r.access("LDRB", x, vector, 0, t)
            r("EORS", x, other)
            r("BEQ", skip, "f")
        else:
            r("MOVS", t, vector.lead)
            r("LDRSB" if dtype == ir.INT8 else "LDRSH", x, vector.register, t)
        vector.lead += dtype.itemsize
        if count < _TILE:
            for index, total in enumerate(sums):
                r("LDRB", t, weights.register, weights.lead + index)
                multiply(t, total)
            weights.lead += count
        elif sparse:
            for first in 0, 4:
                r("LDR", word, weights.register, weights.lead + first)
                multiply_four(word, sums[first:])
            weights.lead += count
        else:
            r("LDM2", weights.register, word, other)
            multiply_four(word, sums)
            multiply_four(other, sums[4:])
        if sparse:
            r("LABEL", skip)

    r("RESTORE", x, output)
    for index, total in enumerate(sums):
        r("MOV", word, total)
        if count == _TILE and index % 4 < 3:
            r("MOV", t, sums[index + 1])
            r("LSLS", t, t, 8)
            r("SUB", word, t)
        r("STM", x, word)
    return r
