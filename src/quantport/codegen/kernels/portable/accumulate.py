"""Convolutions, matrix products and pools."""

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.patches import Patches
from quantport.codegen.syntax import render
from quantport.codegen.unit import Unit
from quantport.codegen.weights import Rows
from quantport.codegen.windows import Geometry


def depthwise(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    """Sums all channels of a pixel side by side, which a compiler can vectorize."""
    epilogue = Epilogue.of_conv(op, node)
    if not 1 < op.groups == node.inputs[0].shape[3] or epilogue.accumulator != ir.INT32:
        return None
    g = Geometry.of(op.window, node)
    constants = {"weights": np.moveaxis(op.weight, 0, -1), "biases": op.bias.astype(np.int32)}
    body = render("portable/depthwise.c.j2", op=op, g=g, epilogue=epilogue)
    scratch = constants["biases"].nbytes
    return Code(
        "depthwise", body, constants | epilogue.constants, scratch, g.overlaps(buffered=True)
    )


def patch_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    if node.output.dtype == ir.FLOAT32 or node.output.size == len(op.weight):
        return None
    epilogue = Epilogue.of_conv(op, node)
    patches = Patches.of(op, node, ir.INT16).in_strips_of(1)
    rows = Rows(patches.matrix())
    constants = {"weights": rows.packed} | _biases(folded_bias(op), epilogue) | epilogue.constants
    values = {"rows": rows, "epilogue": epilogue, "biased": "biases" in constants}
    return patches.code("conv", render("portable/product.c.j2", p=patches, **values), constants)


def direct_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code:
    g, epilogue, rows = Geometry.of(op.window, node), Epilogue.of_conv(op, node), Rows(op.weight)
    constants = {"weights": rows.packed} | _biases(op.bias, epilogue) | epilogue.constants
    values = {"rows": rows, "epilogue": epilogue, "biased": "biases" in constants}
    body = render("portable/conv.c.j2", op=op, g=g, **values)
    name = "dense" if op.weight.shape[1:] == (1, 1, node.inputs[0].size) else "conv"
    return Code(name, body, constants, overlaps=g.overlaps())


def _biases(biases: np.ndarray, epilogue: Epilogue) -> dict[str, np.ndarray]:
    """No array if all its bits are zero."""
    return {"biases": biases.astype(epilogue.accumulator)} if any(biases.tobytes()) else {}


def matmul(op: ir.MatMul, node: ir.Node, unit: Unit) -> Code:
    (a, b), epilogue = node.inputs, Epilogue.of_matmul(node)
    return Code("matmul", render("portable/matmul.c.j2", op=op, a=a, b=b, epilogue=epilogue))


def pool(op: ir.Pool, node: ir.Node, unit: Unit) -> Code:
    g, dtype = Geometry.of(op.window, node), node.inputs[0].dtype
    least = -np.inf if dtype == ir.FLOAT32 else ir.limits(dtype)[0]
    epilogue = Epilogue.of_pool(op, node)
    body = render("portable/pool.c.j2", op=op, g=g, least=least, epilogue=epilogue)
    return Code(f"{op.kind}_pool", body, epilogue.constants, overlaps=g.overlaps())
