"""Stores quantized constants in their final type."""

import numpy as np
import onnxscript.optimizer
from onnxscript import ir

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_ANY_SIZE = 2**62


def constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def fold_codes(model: ir.Model) -> None:
    """Folds the constant operands of each `DequantizeLinear`, however large they are."""
    feeding: set[ir.Node] = set()
    for node in reversed(model.graph):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        if (
            node.op_type not in _PAIR
            and readers
            and all(reader in feeding or reader.op_type == "DequantizeLinear" for reader in readers)
        ):
            feeding.add(node)
    onnxscript.optimizer.fold_constants(
        model, output_size_limit=_ANY_SIZE, should_fold=feeding.__contains__
    )


def pack_nibbles(graph: ir.Graph) -> None:
    """Makes int4 of each weight whose codes and zero points fit."""
    packed: dict[tuple[ir.Value, int], ir.Value] = {}

    def pack(value: ir.Value, array: np.ndarray, offset: int) -> ir.Value:
        if (value, offset) not in packed:
            nibbles = (array - np.uint8(offset)).view(np.int8).astype(ir.DataType.INT4.numpy())
            name = f"{value.name}_int4_{offset}"
            packed[value, offset] = ir.val(name, const_value=ir.tensor(nibbles, name=name))
            graph.register_initializer(packed[value, offset])
        return packed[value, offset]

    for node in graph:
        if node.op_type != "DequantizeLinear" or len(node.inputs) < 3:
            continue
        codes, zero_points = constant(node.inputs[0]), constant(node.inputs[2])
        if codes is None or zero_points is None or codes.dtype != np.uint8 or codes.ndim < 2:
            continue
        low = int(min(codes.min(), zero_points.min()))
        high = int(max(codes.max(), zero_points.max()))
        # Signed codes are stored around 128, and unsigned ones from 0.
        if offset := next((x for x in (128, 8) if x - 8 <= low and high < x + 8), None):
            weight, _, zero = node.inputs
            assert weight is not None and zero is not None
            node.replace_input_with(0, pack(weight, codes, offset))
            is_zero = (zero_points == offset).all()
            node.replace_input_with(2, None if is_zero else pack(zero, zero_points, offset))
