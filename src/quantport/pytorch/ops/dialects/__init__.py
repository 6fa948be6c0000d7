"""The rewrites, a module for each library that defines quantized operators."""

from quantport.pytorch.ops.dialects import affine, cadence, cadence_windows, decomposed

__all__ = ["affine", "cadence", "cadence_windows", "decomposed"]
