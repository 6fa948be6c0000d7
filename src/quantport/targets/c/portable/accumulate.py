"""Convolutions, matrix products and pools."""

import numpy as np

from quantport import ir
from quantport.targets.c.epilogue import Epilogue, folded_bias
from quantport.targets.c.kernel import Code
from quantport.targets.c.patches import Patches
from quantport.targets.c.syntax import render
from quantport.targets.c.unit import Unit
from quantport.targets.c.windows import Geometry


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
    biases = folded_bias(op).astype(epilogue.accumulator)
    constants = {"weights": patches.matrix(), "biases": biases} | epilogue.constants
    multiply = render("portable/product.c.j2", p=patches, epilogue=epilogue)
    return patches.code("conv", multiply, constants)


def direct_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code:
    g, epilogue = Geometry.of(op.window, node), Epilogue.of_conv(op, node)
    constants = {"weights": op.weight, "biases": op.bias.astype(epilogue.accumulator)}
    body = render("portable/conv.c.j2", op=op, g=g, epilogue=epilogue)
    name = "dense" if op.weight.shape[1:] == (1, 1, node.inputs[0].size) else "conv"
    return Code(name, body, constants | epilogue.constants, overlaps=g.overlaps())


def matmul(op: ir.MatMul, node: ir.Node, unit: Unit) -> Code:
    a, b = node.inputs
    largest = 255**2 if a.dtype == ir.INT8 else 2**30
    bound = min(largest * a.shape[2], 2**47 if a.dtype == ir.INT16 else 2**31 - 1)
    epilogue = Epilogue.of(node, bound)
    return Code("matmul", render("portable/matmul.c.j2", op=op, a=a, b=b, epilogue=epilogue))


def pool(op: ir.Pool, node: ir.Node, unit: Unit) -> Code:
    g, dtype = Geometry.of(op.window, node), node.inputs[0].dtype
    least = -np.inf if dtype == ir.FLOAT32 else ir.limits(dtype)[0]
    epilogue = Epilogue.of(node)
    body = render("portable/pool.c.j2", op=op, g=g, least=least, epilogue=epilogue)
    return Code(f"{op.kind}_pool", body, epilogue.constants, overlaps=g.overlaps())
