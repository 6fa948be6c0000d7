"""Linear and cubic resizing: along each axis in turn, a weighted sum of a few neighbours."""

from collections.abc import Mapping

import numpy as np

from quantport import ir
from quantport.lowering.affine import Affine, Term
from quantport.lowering.builder import LayerBuilder
from quantport.lowering.indexing import gathered
from quantport.lowering.qparams import QParams
from quantport.lowering.values import Floats, Quantized, Value

Taps = list[tuple[np.ndarray, np.ndarray]]  # for each neighbour: where it is, and its weight


def resize(b: LayerBuilder, x: Value, matrices: Mapping[int, np.ndarray]) -> Value:
    """For each axis to resize, `matrices` has the weight of every input (row) in every output."""
    axes = {axis: _taps(matrix, len(x.shape) - 1 - axis) for axis, matrix in matrices.items()}
    codes = x.small_codes()
    if codes is None:
        reals = x.floats()
        for axis, taps in axes.items():
            operands = ir.Operands()
            first, *rest = (
                operands.read(gathered(b, reals, axis, picks))
                * operands.constant(weights, ir.FLOAT32)
                for picks, weights in taps
            )
            reals = operands.map(b, sum(rest, first))
        return Floats(b, reals)

    def along(source: Quantized, axis: int) -> Affine:
        terms = [
            Term(Quantized(b, gathered(b, source.tensor, axis, picks), source.qparams), weights)
            for picks, weights in axes[axis]
        ]
        return Affine(b, terms)

    *earlier, last = axes
    for axis in earlier:  # 16 bits between the axes, so that rounding twice costs nothing
        gain = np.abs([weights for _, weights in axes[axis]]).sum(axis=0).max()
        largest = codes.qparams.scale * codes.qparams.reach * gain
        codes = along(codes, axis).rounded(b, QParams.int16(largest))
    return along(codes, last)


def _taps(matrix: np.ndarray, later_axes: int) -> Taps:
    count = np.count_nonzero(matrix, axis=0).max()
    picks = np.argsort(matrix == 0, axis=0, kind="stable")[:count]
    weights = np.take_along_axis(matrix, picks, axis=0).reshape(*picks.shape, *[1] * later_axes)
    return list(zip(picks, weights, strict=True))
