"""The largest models that quantport takes. Larger ones are refused before the slow work starts."""

import math
from collections.abc import Sequence

from torch import fx, nn

from quantport.errors import QuantportError

MOST_LAYERS = 5_000  # modules without submodules
MOST_NODES = 50_000  # of a graph, which has about ten for each quantized layer
MOST_ELEMENTS = 2**28  # of one tensor: its bytes then fit a C int, whatever its type


def check_model(model: nn.Module) -> None:
    if isinstance(model, fx.GraphModule):
        count, limit, unit = len(model.graph.nodes), MOST_NODES, "graph nodes"
    else:
        leaves = (next(each.children(), None) is None for each in model.modules())
        count, limit, unit = sum(leaves), MOST_LAYERS, "layers"
    if count > limit:
        raise QuantportError(
            f"the model has {count:,} {unit}, and the limit is {limit:,}. Split it into parts."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        check_tensor(name, tensor.shape)


def check_tensor(layer: str, shape: Sequence[int]) -> None:
    if (size := math.prod(shape)) > MOST_ELEMENTS:
        raise QuantportError(
            f"{layer!r} has a tensor of {size:,} elements, and the limit is {MOST_ELEMENTS:,}. "
            "Use smaller inputs, or split the layer."
        )
