"""Convolutions and dense layers, as a `Product`."""

from dataclasses import replace

import numpy as np

from quantport import ir
from quantport.codegen.epilogue import Epilogue, folded_bias
from quantport.codegen.kernel import Code
from quantport.codegen.kernels.dsp.finish import Finish
from quantport.codegen.kernels.dsp.multiplication import Multiplication
from quantport.codegen.kernels.dsp.packing import BYTES, NIBBLES, STACKED
from quantport.codegen.kernels.dsp.product import Product
from quantport.codegen.patches import Patches
from quantport.codegen.syntax import ctype, render
from quantport.codegen.unit import Unit
from quantport.codegen.weights import is_4_bit
from quantport.codegen.windows import Geometry

_WORTH_A_LAST_BIAS = 16  # taps, from which stacking saves more than that addition costs
_WORTH_WIDENING = 9  # output channels, from which an int16 copy of the input repays itself
_STRIP_BYTES = 256  # of output for each call; the output keeps this far from the input


def dense(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    """One row, which is multiplied where it lies."""
    x, result = node.inputs[0], node.output
    one_row = op.weight.shape == (result.size, 1, 1, x.size)
    if x.dtype == ir.FLOAT32 or not one_row or op.window.padding != ir.Window().padding:
        return None
    product = replace(_product(op, node), narrow=x.dtype == ir.INT8)
    weights = np.pad(op.weight[:, 0, 0], ((0, 0), (0, -x.size % product.taps)))
    if weights.shape[1] * x.dtype.itemsize >= x.nbytes + 4:  # it would read past the input
        return None
    if product.narrow:
        weights = weights[:, widened_order(weights.shape[1])]
    product = replace(product, depth=weights.shape[1])
    multiplication = Multiplication.of(product, Epilogue.of_conv(op, node), result.size, 1, 1)
    body = [
        "const int count = 1, group = 0;",
        f"const {ctype(x.dtype)} *patches = input;",
        f"{ctype(result.dtype)} *to = output;",
        multiplication.statements(unit, "weights", 0),
    ]
    constants = _constants(op, multiplication, weights)
    return Code("dense", "\n".join(body), constants, multiplication.pending)


def pointwise(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    """Pixels of whole words, which are multiplied where they lie."""
    x, g = node.inputs[0], Geometry.of(op.window, node)
    if x.dtype == ir.FLOAT32 or op.window != ir.Window() or op.groups > 1:
        return None
    if x.dtype == ir.INT8 and g.output_channels >= _WORTH_WIDENING:
        return None
    product = replace(_product(op, node), narrow=x.dtype == ir.INT8)
    if g.channels % product.taps:
        return None
    product = replace(product, depth=g.channels, pitch=g.channels * x.dtype.itemsize)
    epilogue = Epilogue.of_conv(op, node)
    multiplication = Multiplication.of(product, epilogue, g.output_channels, 1, g.pixels)
    tile, pixel = multiplication.tiles[0].pixels, multiplication.product.output_pitch
    strip = tile * max(_STRIP_BYTES // (tile * pixel), 1)
    multiply = multiplication.statements(unit, "weights", 0)
    body = render("dsp/pointwise.c.j2", g=g, strip=strip, multiply=multiply)
    weights = op.weight[:, 0, 0, widened_order(g.channels) if product.narrow else slice(None)]
    constants = _constants(op, multiplication, weights)
    return Code("conv", body, constants, multiplication.pending * strip, g.overlaps(strip))


def patch_conv(op: ir.Conv, node: ir.Node, unit: Unit) -> Code | None:
    x = node.inputs[0]
    if x.dtype == ir.FLOAT32:
        return None
    product = _product(op, node)
    patches = Patches.of(op, node, ir.INT16, alignment=product.taps)
    g = patches.geometry
    multiplication = Multiplication.of(
        replace(product, depth=patches.depth, pitch=2 * patches.pitch),
        Epilogue.of_conv(op, node),
        g.output_channels,
        rows=g.batch * g.y.outputs * op.groups,
        width=g.x.outputs,
    )
    patches = patches.in_strips_of(multiplication.tiles[0].pixels, multiplication.pending)
    gather, order = _gather(patches)
    constants = _constants(op, multiplication, patches.matrix(order))
    weights = f"weights + group * {constants['weights'].size // op.groups}"
    multiply = multiplication.statements(unit, weights, patches.nbytes)
    code = patches.code("conv", multiply, constants, gather)
    return replace(code, scratch=code.scratch + multiplication.pending * patches.pixels)


def _gather(patches: Patches) -> tuple[str, np.ndarray | None]:
    """It takes words if the channels fill them, and may then leave those in another order."""
    x = patches.geometry.input
    if patches.channels * x.dtype.itemsize % 4:
        return render("dsp/gather_elements.c.j2", p=patches), None
    order = widened_order(patches.channels) if x.dtype == ir.INT8 else None
    return render("dsp/gather_words.c.j2", p=patches, x=x), order


def widened_order(count: int) -> np.ndarray:
    """SXTB16 takes the even bytes of a word, and then the odd ones."""
    return np.arange(count).reshape(-1, 4)[:, [0, 2, 1, 3]].ravel()


def _product(op: ir.Conv, node: ir.Node) -> Product:
    """With the smallest and fastest packing whose sums cannot overflow, but no layout yet."""
    epilogue, biases = Epilogue.of_conv(op, node), folded_bias(op)
    finish, channels = Finish.of_conv(op, node), len(op.weight) // op.groups
    plain = Product(0, channels, 0, 0, BYTES, "first" if biases.any() else None, finish)
    if epilogue.accumulator != ir.INT32:
        return replace(plain, wide=True)

    weights = op.weight.reshape(len(op.weight), -1)
    up, down = (part.sum(axis=1) for part in (weights.clip(min=0), weights.clip(max=0)))
    low, high = ir.limits(node.inputs[0].dtype)
    extremes = np.stack([up * high + down * low, up * low + down * high])
    late = replace(plain, bias=plain.bias and "last")
    if is_4_bit(weights) and np.abs(extremes).max() < 2**27:
        return replace(late, packing=NIBBLES)

    odd = np.arange(len(weights)) % channels % 2 == 1
    if np.any(weights[odd] == -128):
        return plain
    scalable = finish and not finish.own_shifts and finish.scaled(8).fits
    if scalable and np.all(np.abs(extremes + biases)[:, odd] < 2**23):
        return replace(plain, packing=STACKED)
    if weights.shape[1] >= _WORTH_A_LAST_BIAS and np.all(np.abs(extremes)[:, odd] < 2**23):
        return replace(late, packing=STACKED)
    return plain


def _constants(
    op: ir.Conv, multiplication: Multiplication, weights: np.ndarray
) -> dict[str, np.ndarray]:
    product, tile, biases = multiplication.product, multiplication.tiles[0], folded_bias(op)
    factors = np.empty((len(weights), 0), "<u4")
    if product.finish:
        factors = product.finish.table(multiplication.epilogue, len(weights))
    groups = [
        product.pack(tile, weights[rows], biases[rows], factors[rows])
        for rows in np.arange(len(weights)).reshape(op.groups, -1)
    ]
    return {"weights": np.concatenate(groups)} | multiplication.constants
