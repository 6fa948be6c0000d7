"""Translates a call to ONNX by exporting its rewrite, and copying the result in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import evaluator, ir
from torch import Tensor, nn

from quantport.pytorch.compat import decomposed, pytree
from quantport.pytorch.nodes import in_schema_order, schema_arguments
from quantport.pytorch.ops import onnx
from quantport.pytorch.quiet import quiet_libraries
from quantport.pytorch.speed import quick_tracing

_EXAMPLE_SIZE = 64  # of a dynamic axis: wider than a likely window


def translation_by_rewrite(overload: Any, rewrite: Callable[..., Any]) -> Callable[..., Any]:
    parameters = {formal.name: formal for formal in schema_arguments(overload)}
    graphs: dict[str, ir.Graph] = {}  # layers of one shape share an export

    def translate(*args: Any, **kwargs: Any) -> Any:
        recorder: Any = evaluator.default()
        given = in_schema_order(
            overload,
            list(map(_to_torch, parameters.values(), args)),
            {name: _to_torch(parameters[name], value) for name, value in kwargs.items()},
        )
        values = [x for x in given if isinstance(x, ir.Value)]
        key = repr((recorder.opset.version, pytree.tree_map_only(ir.Value, _kind, given)))
        if key not in graphs:
            graphs[key] = _export(_RewriteModule(rewrite, given), values, recorder.opset.version)
        results = _copy(graphs[key], values, recorder.nodes)
        return results[0] if len(results) == 1 else results

    return translate


def _kind(value: ir.Value) -> str:
    return f"{value.dtype}{value.shape}"


def _dtype(code: Any) -> torch.dtype:
    return getattr(torch, ir.DataType(code).numpy().name)


def _to_torch(parameter: Any, value: Any) -> Any:
    if "ScalarType" not in str(parameter.real_type):
        return value
    return None if value in (None, -1) else _dtype(value)


class _RewriteModule(nn.Module):
    """One call of a rewrite, as a function of its tensors."""

    def __init__(self, rewrite: Callable[..., Any], given: Sequence[Any]) -> None:
        super().__init__()
        self.rewrite, self.given = rewrite, given
        self.eval()

    def forward(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)

        def substitute(argument: Any) -> Any:
            if isinstance(argument, list):  # a block whose size is dynamic spans its axis
                shape = tensors[0].shape
                return [shape[i] if isinstance(x, ir.Value) else x for i, x in enumerate(argument)]
            return next(remaining) if isinstance(argument, ir.Value) else argument

        return self.rewrite(*map(substitute, self.given))


def _export(call: _RewriteModule, values: Sequence[Any], opset: int) -> ir.Graph:
    examples, axes = [], []
    for value in values:
        dynamic = [axis for axis, size in enumerate(value.shape) if not isinstance(size, int)]
        shape = [_EXAMPLE_SIZE if i in dynamic else size for i, size in enumerate(value.shape)]
        examples.append(torch.empty(shape, dtype=_dtype(value.dtype)))
        axes.append(dict.fromkeys(dynamic, torch.export.Dim.AUTO))
    table = onnx.TRANSLATIONS | {decomposed.dequantize_per_token.default: _dequantize_rows}
    with quiet_libraries(), quick_tracing():
        program = torch.export.export(call, (examples,), dynamic_shapes=(axes,))
        return onnx.to_onnx(program, table, opset).graph


def _dequantize_rows(codes: Any, scales: Any, zero_points: Any, *rest: Any) -> Any:
    """Translates a weight that is dequantized by token, as a rewrite does with unknown scales.

    Unlike arithmetic, `DequantizeLinear` keeps the weight as integers through the optimizer.
    """
    if len(codes.shape) != 2:
        return onnx.dequantize_per_token(codes, scales, zero_points, *rest)
    recorder: Any = evaluator.default()
    scales, zero_points = (recorder.opset.Reshape(x, [-1]) for x in (scales, zero_points))
    return onnx.dequantize_per_channel(codes, scales, zero_points, 0, *rest[:3])


def _copy(graph: ir.Graph, inputs: Sequence[ir.Value], nodes: list[ir.Node]) -> list[ir.Value]:
    """Appends the graph's nodes, reading `inputs`, and returns their results."""
    copies: dict[Any, Any] = {None: None, **dict(zip(graph.inputs, inputs, strict=True))}
    for value in graph.initializers.values():
        nodes.append(ir.node("Constant", [], {"value": value.const_value}))
        copies[value] = nodes[-1].outputs[0]
    for node in graph:
        operands, count = [copies[x] for x in node.inputs], len(node.outputs)
        nodes.append(ir.node(node.op_type, operands, dict(node.attributes), num_outputs=count))
        copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return [copies[value] for value in graph.outputs]
