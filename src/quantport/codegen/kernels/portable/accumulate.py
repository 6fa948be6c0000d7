"""Convolutions, matrix products and pools. Each has its loops in a template beside this file."""

import math
from collections.abc import Iterator

import numpy as np

from quantport import ir
from quantport.codegen.cost import compiled_c
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.im2col import Im2col
from quantport.codegen.kernel import Candidate, Terms
from quantport.codegen.rows import Rows, crop
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.weights import WeightRows
from quantport.codegen.windows import Geometry


def depthwise(op: ir.Conv, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    """Sums all channels of a pixel side by side, which a compiler can vectorize."""
    g, epilogue = Geometry.of(node), Epilogue.of_conv(op, node)
    if not 1 < op.groups == g.channels or epilogue.accumulator != ir.INT32:
        return
    constants = {"weights": np.moveaxis(op.weight, 0, -1), "biases": op.bias.astype(np.int32)}
    yield Candidate(
        "portable.depthwise",
        "depthwise",
        compiled_c(macs=1.5 * node.macs, outputs=node.output.size),
        lambda _, rows: render("portable/depthwise.c.j2", op=op, g=g.crop(rows), epilogue=epilogue),
        constants | epilogue.constants,
        constants["biases"].nbytes,
        g.overlaps(buffered=True),
    )


def conv(op: ir.Conv, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    """im2col is faster, and the direct loops need no scratch. Floats keep the IR's order."""
    is_float, one_pixel = node.output.dtype == ir.FLOAT32, node.output.size == len(op.weight)
    pointwise = op.window.kernel == (1, 1)  # both store such weights alike
    if is_float or pointwise or not terms.shared:
        yield _direct(op, node, terms)
    if not is_float and (not one_pixel or (terms.shared and not pointwise)):
        for im2col in Im2col.of(op, node, terms, ir.INT16).strips(1):
            yield _gemm(im2col, node, terms)


def _direct(op: ir.Conv, node: ir.Node, terms: Terms) -> Candidate:
    g, epilogue = Geometry.of(node), Epilogue.of_conv(op, node)
    weights = WeightRows(op.weight, terms.in_nibbles(op.weight))
    constants = _constants(weights, op.bias, epilogue)
    values = {"op": op, "rows": weights, "epilogue": epilogue, "biased": "biases" in constants}
    taps = node.output.size * math.prod(op.window.kernel)
    return Candidate(
        "portable.direct",
        "dense" if op.weight.shape[1:] == (1, 1, g.input.size) else "conv",
        compiled_c(macs=1.25 * node.macs + 2 * taps, outputs=node.output.size),
        lambda _, rows: render("portable/conv.c.j2", g=g.crop(rows), **values),
        constants,
        overlaps=g.overlaps(),
        weight_at=weights.weight_at,
    )


def _gemm(im2col: Im2col, node: ir.Node, terms: Terms) -> Candidate:
    op, epilogue = im2col.op, Epilogue.of_conv(im2col.op, node)
    weights = WeightRows(im2col.matrix(), terms.in_nibbles(op.weight))
    constants = _constants(weights, folded_bias(op), epilogue)
    values = {"p": im2col, "rows": weights, "epilogue": epilogue, "biased": "biases" in constants}
    return Candidate(
        "portable.im2col",
        "conv",
        compiled_c(macs=node.macs, outputs=node.output.size) + im2col.cost,
        lambda _, rows: im2col.loops(rows, render("portable/gemm.c.j2", **values)),
        constants,
        im2col.nbytes,
        im2col.overlaps,
        weights.weight_at,
    )


def _constants(
    weights: WeightRows, biases: np.ndarray, epilogue: Epilogue
) -> dict[str, np.ndarray]:
    """Biases whose bits are all zero get no array."""
    stored = {"biases": biases.astype(epilogue.accumulator)} if any(biases.tobytes()) else {}
    return {"weights": weights.packed} | stored | epilogue.constants


def matmul(op: ir.MatMul, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    def emit(unit: Unit, rows: Rows) -> str:
        a, b = crop(node, rows).inputs
        return render("portable/matmul.c.j2", op=op, a=a, b=b, epilogue=Epilogue.of_matmul(node))

    cost = compiled_c(macs=1.25 * node.macs, outputs=node.output.size)
    yield Candidate("portable.matmul", "matmul", cost, emit)


def pool(op: ir.Pool, node: ir.Node, terms: Terms) -> Iterator[Candidate]:
    yield pool_in_c("portable", op, node, cycles_per_tap=6)


def pool_in_c(instruction_set: str, op: ir.Pool, node: ir.Node, cycles_per_tap: float) -> Candidate:
    """A pool by the template `pool.c.j2` of an instruction set."""
    g, epilogue, size = Geometry.of(node), Epilogue.of_pool(op, node), node.output.size
    least = -np.inf if g.input.dtype == ir.FLOAT32 else ir.limits(g.input.dtype)[0]
    template, values = f"{instruction_set}/pool.c.j2", {"least": least, "epilogue": epilogue}
    operations = size * (2 + math.prod(op.window.kernel) * cycles_per_tap / 2)
    return Candidate(
        f"{instruction_set}.pool",
        f"{op.kind}_pool",
        compiled_c(operations=operations, outputs=size * (op.kind == "sum") / 2),
        lambda _, rows: render(template, op=op, g=g.crop(rows), **values),
        epilogue.constants,
        overlaps=g.overlaps(),
    )
