"""Rescales and stores a sum in three instructions: SMMLA, a saturating shift, and the store."""

from dataclasses import dataclass, replace

import numpy as np

from quantport import ir
from quantport.targets.c.dsp.registers import Value
from quantport.targets.c.dsp.routine import Pointer, Routine
from quantport.targets.c.epilogue import Epilogue
from quantport.targets.c.integers import SATURATION_BITS

_STORES = {1: "STRB", 2: "STRH"}


@dataclass(frozen=True)
class Finish:
    """`clamp((high_word(sum * multiplier) + bias) >> shift, low, high)`, of `itemsize` bytes."""

    bias: int
    shift: int
    low: int
    high: int
    itemsize: int
    multiplier: int | None  # if all channels have the same

    @classmethod
    def of(cls, epilogue: Epilogue) -> "Finish | None":
        common, rescale = epilogue.common, epilogue.rescale
        if not common or not rescale or epilogue.dtype == ir.INT32:
            return None
        shared = None if np.ptp(common.multipliers) else int(common.multipliers.flat[0])
        size = epilogue.dtype.itemsize
        finish = cls(common.bias, common.shift, rescale.low, rescale.high, size, shared)
        return finish if finish.fits else None

    def scaled(self, bits: int) -> "Finish":
        """The same for a sum that is `2**bits` times too large."""
        return replace(self, bias=self.bias << bits, shift=self.shift + bits)

    @property
    def fits(self) -> bool:
        return abs(self.addend) < 2**30 and self.shift < 32

    @property
    def addend(self) -> int:
        """For SMMLA. A clamp that SSAT cannot do starts with USAT, whose range starts at 0."""
        signed = (self.low, self.high) in SATURATION_BITS
        return self.bias if signed else self.bias - (self.low << self.shift)

    def store(
        self, asm: Routine, total: Value, multiplier: Value, addend: Value, to: Pointer, offset: int
    ) -> None:
        x = asm.op("SMMLA", total, multiplier, addend)
        if bits := SATURATION_BITS.get((self.low, self.high)):
            x = asm.op("SSAT", x, bits, self.shift)
        else:
            span = self.high - self.low
            bits = span.bit_length()
            x = asm.op("USAT", x, bits, self.shift)
            if slack := 2**bits - 1 - span:  # lifts the top of the range to where USAT cuts
                asm.add(x, slack)
                x = asm.op("USAT0", x, bits)
            asm.add(x, self.low - slack)
        asm.store(_STORES[self.itemsize], x, to, offset)
