"""A vector times a matrix: dense layers, and the convolutions that cannot use pairs.

No weight is used twice, so none is unpacked. A word holds the unsigned weights of four outputs.
Sum `i` takes `x * (word >> 8 * i)`, and so exceeds output `i` by 256 times sum `i + 1`, which is
taken off at the end. All of it holds modulo 2**32, so overflow on the way does no harm. With
4-bit weights a word serves eight outputs in the same way.
"""

from functools import partial

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.thumb1.routine import (
    HIGH,
    MAX_OFFSET,
    Pointer,
    Routine,
    best_unrolled,
)
from quantport.codegen.loops import View, nest
from quantport.codegen.patches import Patches
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.weights import is_4_bit

_SUMS = ("r6", "r7", *HIGH)
TILE = len(_SUMS)


def dense(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    x, epilogue = node.inputs[0], Epilogue.of_conv(op, node)
    if epilogue.accumulator != ir.INT32 or 1 < op.groups == x.shape[3]:
        return None
    patches = Patches.of(op, node, x.dtype).in_strips_of(1)
    g, depth = patches.geometry, patches.depth
    bits = 4 if is_4_bit(op.weight) else 8
    offset = 2 ** (bits - 1)
    # An input that cannot be negative is most often a ReLU's, and so about half of it is zeros.
    sparse = op.zero_point == -128

    routines = sum_routines(
        unit, x.dtype, depth, patches.outputs, op.groups * g.pixels, bits, sparse
    )
    codes = (patches.matrix().astype(np.int16) + offset).astype(np.uint8)
    weights = np.stack([_packed(rows, bits) for rows in np.split(codes, op.groups)])
    biases = op.bias - offset * 128 * depth if sparse else folded_bias(op)
    constants = {"weights": weights, **epilogue.constants}
    if biases.any():
        constants["biases"] = biases.astype(np.uint32)
    direct = op.window.kernel == (1, 1) and not (g.y.padded or g.x.padded)
    body = render(
        "thumb1/dense.c.j2",
        p=patches,
        direct=direct,
        tile=TILE,
        bits=bits,
        routines=routines,
        constants=constants,
        epilogue=epilogue,
        add_up=add_up(depth),
    )
    name = "dense" if op.weight.shape[1:] == (1, 1, x.size) else "conv"
    if direct:
        return Code(name, body, constants, overlaps=g.overlaps())
    return patches.code(name, body, constants)


def sum_routines(
    unit: Unit,
    dtype: np.dtype,
    depth: int,
    outputs: int,
    vectors: int,
    bits: int = 8,
    sparse: bool = False,
) -> str:
    """C for the routine that suits `outputs`: a whole tile, or what is left after those."""
    whole, rest = divmod(outputs, TILE)
    names = [
        best_unrolled(partial(_sums, dtype, depth, count, bits, sparse), calls).define(unit, "sums")
        for count, calls in ((TILE, whole * vectors), (rest, vectors))
        if count and calls
    ]
    return f"(outputs == {TILE} ? {names[0]} : {names[1]})" if whole and rest else names[0]


def add_up(depth: int) -> str:
    """C that adds all of `vector` to `excess`."""
    vector = [View("vector", (1,))]
    return nest(
        (depth,), vector, lambda at: f"excess += (uint32_t){at[0]};", index="k", unroll=True
    )


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """Tile by tile, with the weights that one input meets side by side, in whole words."""
    if bits == 4:
        codes = np.pad(codes, ((0, len(codes) % 2), (0, 0)))
        codes = codes[0::2] | codes[1::2] << 4
    size = TILE * bits // 8
    tiles = [codes[first : first + size].T.ravel() for first in range(0, len(codes), size)]
    return np.pad(np.concatenate(tiles), (0, -codes.size % 4))


def _sums(dtype: np.dtype, depth: int, count: int, bits: int, sparse: bool, unroll: int) -> Routine:
    """Takes the vector, a tile's weights, and where to store its `count` sums."""
    r, sums = Routine(), _SUMS[:count]
    vector, weights, x, t, word, other = Pointer("r0"), Pointer("r1"), "r2", "r3", "r4", "r5"
    # Only a whole tile keeps its weights aligned for words.
    load, size = ("LDR", 4) if count == TILE else ("LDRB", 1)
    shared = 8 * size // bits
    loads = [sums[first : first + shared] for first in range(0, count, shared)]

    def multiply(codes: str, totals: tuple[str, ...]) -> None:
        for index, total in reversed(list(enumerate(totals))):
            if index:
                r("LSRS", t, codes, bits * index)
            r("MULS", t if index else codes, x)
            r("ADD", total, t if index else codes)

    output = r.save("r2")
    r("MOVS", t, 0)
    for total in sums:
        r("MOV", total, t)
    if sparse:
        r("MOVS", other, 128)
    for _ in r.repeat(depth, unroll, vector, dtype.itemsize, t, weights):
        skip = r.label()
        r.reach(weights, 0, (MAX_OFFSET + 1 - len(loads)) * size, t)  # for both ways of the branch
        if sparse:
            r.access("LDRB", x, vector, 0, t)
            r("EORS", x, other)
            r("BEQ", skip, "f")
        else:
            r("MOVS", t, vector.lead)
            r("LDRSB" if dtype == ir.INT8 else "LDRSH", x, vector.register, t)
        vector.lead += dtype.itemsize
        if (load, len(loads), sparse) == ("LDR", 2, False):
            r("LDM2", weights.register, word, other)
            multiply(word, loads[0])
            multiply(other, loads[1])
            continue
        for totals in loads:
            r(load, word, weights.register, weights.lead)
            multiply(word, totals)
            weights.lead += size
        if sparse:
            r("LABEL", skip)

    r("RESTORE", x, output)
    for totals in loads:
        for total, above in zip(totals, [*totals[1:], None], strict=True):
            r("MOV", word, total)
            if above:
                r("MOV", t, above)
                r("LSLS", t, t, bits)
                r("SUB", word, t)
            r("STM", x, word)
    return r
