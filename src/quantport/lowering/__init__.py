"""From the canonical PyTorch graph to the IR."""

from quantport.lowering.walk import Lowered, lower

__all__ = ["Lowered", "lower"]
