"""The sizes and names that quantport takes. Others are refused before the slow work starts."""

import math
from collections.abc import Sequence
from functools import partial

from torch import Tensor, fx, jit, nn
from torch.export import ExportedProgram

from quantport.errors import QuantportError
from quantport.pytorch.nodes import layer_name

MOST_LAYERS = 5_000  # modules without submodules
MOST_NODES = 50_000  # of a graph, which has about ten for each quantized layer
MOST_ELEMENTS = 2**28  # of one tensor: its bytes then fit a C int, whatever its type


def check_model(model: nn.Module) -> None:
    if isinstance(model, fx.GraphModule):
        count, limit, unit = len(model.graph.nodes), MOST_NODES, "graph nodes"
    else:
        uses = model.named_modules(remove_duplicate=False)
        leaves = (next(each.children(), None) is None for _, each in uses)
        count, limit, unit = sum(leaves), MOST_LAYERS, "layers"
    if count > limit:
        raise QuantportError(
            f"the model has {count:,} {unit}, and the limit is {limit:,}. Split it into parts."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        _check_name(name)
        check_tensor(name, tensor.shape)


def check_program(program: ExportedProgram) -> None:
    check_model(program.graph_module)
    for spec in program.graph_signature.input_specs:
        _check_name(spec.target or "")


def check_results(graph: fx.Graph) -> None:
    """Checks the size of each tensor that the graph computes. A dynamic axis counts as 1."""
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), Tensor):
            check_tensor(layer_name(node), [size for size in value.shape if isinstance(size, int)])


def check_as_it_runs(model: nn.Module) -> nn.Module:
    """Makes `model` stop at the first layer whose result is too large."""

    def check(layer: str, _module: nn.Module, _inputs: object, result: object) -> None:
        if isinstance(result, Tensor):
            check_tensor(layer, result.shape)

    for name, module in model.named_modules():
        if not isinstance(module, jit.ScriptModule):  # a script module takes no hooks
            module.register_forward_hook(partial(check, name or type(model).__name__))
    return model


def check_tensor(layer: str, shape: Sequence[int]) -> None:
    if (size := math.prod(shape)) > MOST_ELEMENTS:
        raise QuantportError(
            f"{layer!r} has a tensor of {size:,} elements, and the limit is {MOST_ELEMENTS:,}. "
            "Use smaller inputs, or split the layer."
        )


def _check_name(name: str) -> None:
    """torch.fx puts the name between quotes, unescaped, in Python code that it then runs."""
    if not set(name).isdisjoint('"\\\r\n\0'):
        raise QuantportError(
            f"PyTorch cannot trace a model with a tensor named {name!r}. Rename its module, "
            "without double quotes, backslashes or line breaks."
        )
