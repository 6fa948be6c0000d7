"""Reads the inputs of an exported float program, and makes a module of it that we may edit."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from quantport.errors import QuantportError
from quantport.pytorch import operators
from quantport.pytorch.nodes import argument, is_float, layer_name, operator_name
from quantport.pytorch.quantization.rewrites import simplify
from quantport.pytorch.samples import Slot
from quantport.pytorch.speed import quick_tracing

EVAL_FIRST = "which changes its results; call model.eval() before exporting or quantizing"


def slots_of(program: ExportedProgram) -> list[Slot]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    slots: list[Slot] = []
    for name in program.graph_signature.user_inputs:
        if isinstance(value := values.get(name), Tensor):
            shape = tuple(_fixed_size(size) for size in value.shape)
            slots.append(Slot(str(name), shape, value.dtype, _batch_axis(shape, slots)))
    return slots


@quick_tracing()
def float_module(program: ExportedProgram) -> GraphModule:
    """The program as a module with tensors of its own, and no writes through views."""
    _require_float_inference(program)
    module = _own_module(program)
    nested = any(isinstance(child, GraphModule) for child in module.children())
    if simplify(module.graph) or nested:
        module = _own_module(program.run_decompositions({torch.ops.aten.copy.default: _copy}))
    return module


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Decomposes `aten.copy` into a clone, which PyTorch keeps.

    PyTorch drops a plain copy, and then fails if two buffers take one value, or each other's.
    """
    return source.to(target.dtype).expand(target.shape).clone()


def _own_module(program: ExportedProgram) -> GraphModule:
    unlifted = program.module(check_guards=False)
    module = GraphModule(unlifted, unlifted.graph)
    copies: dict[int, Any] = {}  # tied weights stay tied
    for name, tensor in module.state_dict(keep_vars=True).items():
        owner, _, field = name.rpartition(".")
        setattr(module.get_submodule(owner), field, copy.deepcopy(tensor, copies))
    return module


def _fixed_size(size: int | torch.SymInt) -> int | None:
    return None if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else int(size)


def _batch_axis(shape: Sequence[int | None], earlier: Sequence[Slot]) -> int:
    """The first axis, unless it is fixed beside a free batch, as in the state of an LSTM."""
    free_batch = bool(earlier) and earlier[0].shape[:1] == (None,)
    return shape.index(None) if free_batch and None in shape else 0


def _require_float_inference(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        name = operator_name(node)
        if name.startswith("dequantize_"):
            raise QuantportError("the model is already quantized; compile it as it is")
        used = node.op == "placeholder" and node.users
        if used and is_float(node) and node.meta["val"].dtype != torch.float32:
            path = program.graph_signature.inputs_to_parameters.get(node.name, node.name)
            raise QuantportError(f"'{path}' is not float32; call model.float() first")
        rate = argument(node, "p") or argument(node, "dropout")
        drops = (argument(node, "train") and rate) or argument(node, "dropout_p")
        tracks = name not in operators.BATCH_NORMS or argument(node, "running_mean")
        if drops or (argument(node, "training") and tracks):
            raise QuantportError(f"layer '{layer_name(node)}' is in training mode, {EVAL_FIRST}")
