"""Functions of an int16, too large to list, as interpolated tables."""

import numpy as np

from quantport import ir
from quantport.ir.expr import INTERPOLATION_BITS
from quantport.lowering.builder import Body
from quantport.lowering.grid import Grid


def int16_table(values: np.ndarray, grid: Grid) -> Body:
    """An expression for `values[code + 32768]`, rounded onto `grid`."""
    values = np.clip(np.nan_to_num(values), *grid.decode([grid.low, grid.high]))
    knots = np.append(values[:: 2**INTERPOLATION_BITS], 2 * values[-1] - values[-2])
    unit = (max(np.abs(knots).max(), np.abs(np.diff(knots)).max()) or 1.0) / 32766
    table = np.rint(knots / unit).astype(np.int16)
    rescale = grid.rescale(unit / 2**INTERPOLATION_BITS)

    def body(code: ir.Expr) -> ir.Expr:
        return code.interpolate(table).rescale(rescale)

    return body
