"""A translation table for PyTorch's own ONNX exporter."""

from collections.abc import Callable
from typing import Any

from quantport.pytorch.ops import is_out_variant, register_ops
from quantport.pytorch.ops.registry import NAMESPACES, find_operator
from quantport.pytorch.ops.upstream import defined_operators, overload_named
from quantport.targets import require_extra


def onnx_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The `custom_translation_table` for `torch.onnx.export`, with every operator that is taken."""
    require_extra("onnx", "onnx_translations")
    from quantport.pytorch.ops.onnx import TRANSLATIONS
    from quantport.pytorch.ops.onnx_rewrites import translation_by_rewrite

    register_ops()
    table = {}
    for name in defined_operators(*NAMESPACES):
        operator, overload = find_operator(name), overload_named(name)
        if operator and operator.rewrite and not is_out_variant(name):
            table[overload] = translation_by_rewrite(overload, operator.rewrite)
    return table | TRANSLATIONS
