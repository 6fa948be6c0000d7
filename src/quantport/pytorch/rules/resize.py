"""Linear and cubic resizing: along each axis in turn, a weighted sum of a few neighbours."""

from typing import Any

import numpy as np
import torch

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import Builder, Operands
from quantport.lowering.grid import Grid
from quantport.lowering.registry import rule
from quantport.lowering.values import Floats, Quantized, Value, small_integers
from quantport.pytorch.rules.indexing import gathered

aten = torch.ops.aten
Taps = list[tuple[np.ndarray, np.ndarray]]  # for each neighbour: where it is, and its weight


@rule(
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_bicubic2d.vec,
    aten._upsample_bilinear2d_aa.vec,
    aten._upsample_bicubic2d_aa.vec,
)
def resize(b: Builder, x: Value, *options: Any) -> Value:
    axes = {axis: _taps(b, x.shape, axis, options) for axis in range(2, len(x.shape))}
    codes = small_integers(x)
    if codes is None:
        reals = x.floats()
        for axis, taps in axes.items():
            operands = Operands()
            first, *rest = (
                operands.read(gathered(b, reals, axis, picks))
                * operands.constant(weights, ir.FLOAT32)
                for picks, weights in taps
            )
            reals = operands.map(b, sum(rest, first))
        return Floats(b, reals)

    def along(source: Quantized, axis: int) -> Affine:
        terms = [
            Term(Quantized(b, gathered(b, source.tensor, axis, picks), source.grid), weights)
            for picks, weights in axes[axis]
        ]
        return Affine(b, terms, np.array(0.0))

    *earlier, last = axes
    for axis in earlier:  # 16 bits between the axes, so that rounding twice costs nothing
        gain = np.abs([weights for _, weights in axes[axis]]).sum(axis=0).max()
        grid = Grid.spanning(-32767, 32767, codes.grid.scale * codes.grid.reach * gain / 32767)
        codes = Quantized(b, along(codes, axis).quantize(grid), grid)
    return along(codes, last)


def _taps(b: Builder, shape: ir.Shape, axis: int, options: tuple[Any, ...]) -> Taps:
    """PyTorch resizes one impulse for each position, which shows every weight."""
    size, after = shape[axis], [1] * (len(shape) - 1 - axis)
    impulses = torch.eye(size).reshape(size, *[1] * (axis - 1), size, *after)
    responses = b.call(impulses.expand(size, 1, *shape[2:]), *options).movedim(axis, 1)
    weights = responses.reshape(size, b.shape[axis], -1)[..., 0].double().numpy()
    picks = np.argsort(weights == 0, axis=0, kind="stable")[
        : np.count_nonzero(weights, axis=0).max()
    ]
    chosen = np.take_along_axis(weights, picks, axis=0)
    return [
        (where, weight.reshape(-1, *after)) for where, weight in zip(picks, chosen, strict=True)
    ]
