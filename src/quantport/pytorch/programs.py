"""Turns a saved program into what `compile` takes: a module of tensors, and its examples."""

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.graph import CodeGen

from quantport.pytorch.quantization.exported import slots_of
from quantport.pytorch.samples import Slot


def with_tensor_inputs(module: GraphModule) -> GraphModule:
    """Takes keyword and nested inputs in order, and drops the constants that export built in."""
    graph = module.graph
    graph.set_codegen(CodeGen())
    for node in graph.find_nodes(op="placeholder"):
        if not isinstance(node.meta.get("val"), Tensor) and not node.users:
            graph.erase_node(node)
    return GraphModule(module, graph)


def examples_of(program: ExportedProgram) -> tuple[Tensor, ...]:
    """A free batch size becomes 1; any other free size stays as it was at export."""
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return tuple(_example(traced[slot.name], slot) for slot in slots_of(program))


def _example(traced: Tensor, slot: Slot) -> Tensor:
    shape = [_hint(size) for size in traced.shape]
    if shape and slot.shape[slot.batch_axis] is None:
        shape[slot.batch_axis] = 1
    order = sorted(range(len(shape)), key=lambda axis: -_hint(traced.stride()[axis]))
    return torch.empty_permuted(shape, order, dtype=traced.dtype).zero_()


def _hint(size: int | torch.SymInt) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size
