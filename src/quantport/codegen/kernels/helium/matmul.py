"""Products of two activations. A few columns at a time are made into the weights of a `Product`."""

from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.helium.finish import Finish
from quantport.codegen.kernels.helium.product import LANES, Product, Rows
from quantport.codegen.kernels.helium.routine import VECTOR, WORD, Routine
from quantport.codegen.syntax import block
from quantport.codegen.unit import Unit

_COLUMN_SUMS = ("r4", "r6", "r8", "r10")


def matmul(op: ir.MatMul, node: ir.Node, unit: Unit) -> Code | None:
    a, b = node.inputs
    (batch, height, depth), width = a.shape, b.shape[2]
    # A gather's offsets have 16 bits.
    if a.dtype == ir.FLOAT32 or width * (VECTOR // 2 - 1) >= 2**16:
        return None
    bound = min(255**2 * depth, 2**31 - 1) if a.dtype == ir.INT8 else 2**30 * depth
    finish = Finish(Epilogue.of(node, bound))
    if not finish.is_exact:
        return None
    pitch = depth * a.dtype.itemsize
    rows = Rows(a.dtype, pitch, depth, aligned=pitch % WORD == 0)
    product = Product(rows, finish, height, min(width, LANES), width, ir.INT16)
    product = product.tuned(batch * width / LANES)

    def columns(count: int) -> str:
        part = replace(product, outputs=count)
        pack = _packing(op, part, width).define(unit, "columns")
        multiply = part.routine.define(unit, "product")
        return f"{pack}(input1 + j, scratch);\n{multiply}(input0, scratch, output + j);"

    statements = ["int j = 0;"]
    if width >= LANES:
        statements.append(block(f"for (; j <= {width - LANES}; j += {LANES})", columns(LANES)))
    if width % LANES:
        statements.append(columns(width % LANES))
    for name, x in ("input0", a), ("input1", b), ("output", node.output):
        statements.append(f"{name} += {x.size // batch};")
    body = block(f"for (int n = 0; n < {batch}; n++)", "\n".join(statements))
    return Code("matmul", body, scratch=product.block_bytes(product.outputs) + VECTOR)


def _packing(op: ir.MatMul, p: Product, width: int) -> Routine:
    """Of (first column, constants). It centres the columns, and folds the rows' zero point into
    their biases."""
    r = Routine(2, reserved=["r12", *_COLUMN_SUMS])
    source, target = r.arguments
    dtype, depth, (left, right) = p.rows.dtype, p.rows.length, op.zero_points
    counter, sums = r.register(), _COLUMN_SUMS[: p.outputs]
    offsets = r.indices(width)
    for total in sums:
        r.set(total, -right * depth * bool(left))

    def step(elements: int) -> None:
        for total in sums:
            x = r.gather(source, offsets, dtype, 16, predicated=elements < p.lanes)
            if left:
                r.emit("vaddva.s16", total, x)
            if right:
                r.emit("vsub.i16", x, x, r.scalar(right))
            r.store(x, target, 0, ir.INT16, 16)
            source.move(dtype.itemsize)
            target.move(p.weight_bytes(elements))
        source.move((elements * width - p.outputs) * dtype.itemsize)

    target.move(p.bias_bytes(p.outputs))
    for _ in r.repeat(depth // p.lanes, counter):
        step(p.lanes)
    if p.tail:
        r.predicate(p.tail, 16)
        step(p.tail)
    target.move(-p.block_bytes(p.outputs))
    for total in sums if left else ():
        r.emit("mul", total, total, r.scalar(-left))
    for word, total in enumerate(np.repeat(sums, p.bias_bytes(1) // WORD).tolist()):
        r.access("str", [total], target, WORD * word)
    return r
