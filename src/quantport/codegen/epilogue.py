"""The epilogue of a kernel: the width of its accumulators, and their requantization in C."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from quantport import ir
from quantport.codegen.integers import CommonShift, Integer, rescaled, widely_rescaled
from quantport.codegen.syntax import ctype


@dataclass(frozen=True, eq=False)
class Epilogue:
    rescale: ir.Rescale | None
    dtype: np.dtype  # of the result
    bound: int  # of the sum's magnitude

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        op, x, bound = node.op, node.inputs[0], 2**31 - 1
        if isinstance(op, ir.Conv):
            bound = 0 if x.dtype == ir.FLOAT32 else op.bound(x.dtype)
        elif isinstance(op, ir.MatMul):
            bound = 2**30 * x.shape[2] if x.dtype == ir.INT16 else min(255**2 * x.shape[2], bound)
        elif isinstance(op, ir.Pool):
            bound = min(math.prod(op.window.kernel) * (256**x.dtype.itemsize - 1), bound)
        return cls(vars(op)["rescale"], node.output.dtype, bound)

    @property
    def wide(self) -> bool:
        """Whether the sums are anything but int32."""
        return self.accumulator != ir.INT32

    @property
    def accumulator(self) -> np.dtype:
        if self.dtype == ir.FLOAT32:
            return ir.FLOAT32
        return ir.INT32 if self.bound < 2**31 else np.dtype(np.int64)

    @cached_property
    def common(self) -> CommonShift | None:
        """The requantization with one shift for all channels, if it has such a form."""
        if self.rescale is None or self.wide:
            return None
        return CommonShift.of(self.rescale.multiplier, self.rescale.shift, self.rescale.zero_point)

    @property
    def constants(self) -> dict[str, np.ndarray]:
        """The arrays that `apply` reads."""
        if self.rescale is None or self.uniform:
            return {}
        if common := self.common:
            return {"multipliers": common.multipliers}
        if lifted := self._lifted:
            return {"multipliers": lifted[0].multipliers, "lifts": lifted[1].astype(np.uint8)}
        return {
            "multipliers": self.rescale.multiplier.astype(np.int32),
            "shifts": self.rescale.shift.astype(np.uint8),
        }

    def apply(self, total: str, index: str = "0") -> str:
        """The result for the sum `total`, by the multiplier at `index`."""
        if self.rescale is None:
            return total
        rescale, x = self.rescale, Integer(total, -self.bound, self.bound)
        if self.uniform:
            value = rescaled(x, *self.uniform, rescale)
        elif common := self.common:
            value = common.apply(x, f"multipliers[{index}]").clamped(rescale.low, rescale.high)
        elif lifted := self._lifted:
            common, lifts = lifted
            most = self.bound << int(lifts.max())
            x = Integer(f"(int32_t)((uint32_t){total} << lifts[{index}])", -most, most)
            value = common.apply(x, f"multipliers[{index}]").clamped(rescale.low, rescale.high)
        else:
            value = widely_rescaled(x, f"multipliers[{index}]", f"shifts[{index}]", rescale)
        return f"({ctype(self.dtype)}){value}"

    @property
    def _lifted(self) -> tuple[CommonShift, np.ndarray] | None:
        """The fast form for sums that are first shifted left, each by its own amount."""
        assert self.rescale
        multiplier, shift = self.rescale.multiplier, self.rescale.shift
        lifts = max(shift.max(), 33) - shift
        common = CommonShift.of(multiplier, shift + lifts, self.rescale.zero_point)
        return (
            (common, lifts) if common and max(self.bound, 1) << int(lifts.max()) < 2**31 else None
        )

    @cached_property
    def uniform(self) -> tuple[int, int] | None:
        """The multiplier and the shift, if all elements share them."""
        rescale = self.rescale
        if rescale is None or np.ptp(rescale.multiplier) or np.ptp(rescale.shift):
            return None
        return int(rescale.multiplier.flat[0]), int(rescale.shift.flat[0])


def folded_bias(op: ir.Conv) -> np.ndarray:
    """The bias for sums of `x * weight`, in which padding counts as the zero point."""
    return op.bias - op.zero_point * op.weight.sum(axis=(1, 2, 3), dtype=np.int64)
