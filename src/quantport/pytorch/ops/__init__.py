"""The registry: each quantized PyTorch operator once, as a rewrite into the canonical ones."""

import quantport.pytorch.ops.dialects  # noqa: F401 (fills the registry)
from quantport.pytorch.ops.canonical import CANONICAL
from quantport.pytorch.ops.kernels import load_operators, register_kernels, register_ops
from quantport.pytorch.ops.registry import NAMESPACES, OPERATORS, Form, Operator, find_operator

__all__ = [
    "CANONICAL",
    "NAMESPACES",
    "OPERATORS",
    "Form",
    "Operator",
    "find_operator",
    "load_operators",
    "register_kernels",
    "register_ops",
]
