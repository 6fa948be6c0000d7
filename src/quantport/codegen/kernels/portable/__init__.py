"""Kernels in plain C99. Between them they accept every node."""

from quantport import ir
from quantport.codegen.kernel import InstructionSet
from quantport.codegen.kernels.portable import accumulate, elementwise, movement

PORTABLE = InstructionSet(
    {
        ir.Conv: [accumulate.depthwise, accumulate.patch_conv, accumulate.direct_conv],
        ir.MatMul: [accumulate.matmul],
        ir.Pool: [accumulate.pool],
        ir.Map: [elementwise.copy, elementwise.map_elements],
        ir.Reduce: [elementwise.reduce],
        ir.Transpose: [movement.transpose],
        ir.Slice: [movement.slice_axes],
        ir.Pad: [movement.pad],
        ir.Concat: [movement.concat],
        ir.Gather: [movement.gather],
    },
    libraries=["portable/helpers.c"],
)
