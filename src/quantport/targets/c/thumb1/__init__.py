"""Kernels for Cortex-M0+, which has eight full registers and only the low word of a product."""

from quantport import ir
from quantport.targets.c.kernel import InstructionSet
from quantport.targets.c.portable import PORTABLE
from quantport.targets.c.thumb1 import add, conv, dense, depthwise, matmul, pool

THUMB1 = InstructionSet(
    {
        ir.Conv: [depthwise.depthwise, conv.paired_conv, dense.dense],
        ir.MatMul: [matmul.matmul],
        ir.Map: [add.add],
        ir.Pool: [pool.pool],
    },
    libraries=["assembly.c", "thumb1/instructions.c", "thumb1/helpers.c"],
    base=PORTABLE,
)
