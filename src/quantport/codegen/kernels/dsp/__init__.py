"""Kernels for the DSP extension of Cortex-M4, M7 and M33, which multiplies int16 pairs at once."""

from quantport import ir
from quantport.codegen.cost import PRICES
from quantport.codegen.kernel import InstructionSet
from quantport.codegen.kernels.dsp import conv, depthwise, pool
from quantport.codegen.kernels.portable import PORTABLE

DSP = InstructionSet(
    {
        ir.Conv: [depthwise.depthwise, conv.dense, conv.pointwise, conv.im2col],
        ir.MatMul: [conv.matmul],
        ir.Pool: [pool.pool],
    },
    PRICES["dsp"],
    libraries=["assembly.c", "dsp/instructions.c"],
    base=PORTABLE,
)
