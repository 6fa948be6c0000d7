"""The portable kernels that move elements, with whole vectors where enough are adjacent."""

from functools import partial

import numpy as np

from quantport import ir
from quantport.codegen import loops
from quantport.codegen.kernel import Kernel
from quantport.codegen.kernels.portable import movement
from quantport.codegen.loops import View

_FEWEST_BYTES = 5  # that repay starting a loop


def _copy(
    shape: ir.Shape, dtype: np.dtype, source: View, target: View, aligned: bool = True
) -> str:
    run, last = loops.adjacent(shape, [source, target])
    size = run * dtype.itemsize
    if size < _FEWEST_BYTES:
        return loops.copy(shape, dtype, source, target, aligned)
    return loops.nest(
        shape[:last], [source, target], lambda at: f"qp_copy_bytes(&{at[1]}, &{at[0]}, {size});"
    )


KERNELS: dict[type[ir.Op], list[Kernel]] = {
    ir.Transpose: [partial(movement.transpose, copy=_copy)],
    ir.Slice: [partial(movement.slice_axes, copy=_copy)],
    ir.Pad: [partial(movement.pad, copy=_copy)],
    ir.Concat: [partial(movement.concat, copy=_copy)],
    ir.Gather: [partial(movement.gather, copy=_copy)],
}
