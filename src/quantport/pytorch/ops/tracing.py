"""Puts Python functions in place of a graph's calls, so that exporting traces through them."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from quantport.errors import QuantportError
from quantport.pytorch.compat import pytree, untraced
from quantport.pytorch.nodes import is_random, layer_name, operator_name, varying_nodes
from quantport.pytorch.ops.canonical import DEQUANTIZERS, is_known

aten = torch.ops.aten


class CallReplacer:
    """Edits the module of a functional program in place.

    A replacing function gets its constant operands as real tensors. Whatever it computes from
    constants alone is computed at once, and reaches the next export as a constant.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self._values: dict[fx.Node, Any] = dict.fromkeys(
            varying_nodes(module.graph, also=_must_be_traced)
        )

    def constant(self, node: Any) -> Any:
        """The value of a node that depends on no input and no dequantizer, else None."""
        if not isinstance(node, fx.Node):
            return node
        if node not in self._values:
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def replace(self, node: fx.Node, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        """Makes `node` compute `function(*inputs)`."""
        given, structure = pytree.tree_flatten(list(inputs))
        known = [self.constant(item) for item in given]
        slots = [i for i, x in enumerate(given) if isinstance(x, fx.Node) and known[i] is None]
        layer = layer_name(node)

        def rewritten(*traced: Any) -> Any:
            leaves = (dict(enumerate(known)) | dict(zip(slots, traced, strict=True))).values()
            try:
                with _Folding():
                    return function(*pytree.tree_unflatten(leaves, structure))
            except QuantportError as error:
                raise QuantportError(f"layer {layer!r}: {error}") from None

        self.constant(node)  # evaluates the node while it still has its operator
        node.target, node.args, node.kwargs = rewritten, tuple(given[i] for i in slots), {}

    def finish(self) -> fx.GraphModule:
        """The edited module, without the constants that it no longer reads."""
        graph = self.module.graph
        for check in graph.find_nodes(
            op="call_function", target=aten._assert_tensor_metadata.default
        ):
            graph.erase_node(check)
        graph.eliminate_dead_code()
        return fx.GraphModule(self.module, graph)

    def _evaluate(self, node: fx.Node) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            value = attrgetter(target)(self.module)
            return value.detach() if isinstance(value, Tensor) else value
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.constant)
        return target(*args, **kwargs)


def _must_be_traced(node: fx.Node) -> bool:
    """A weight that was dequantized ahead of time would be stored as floats."""
    return node.op == "call_module" or is_random(node) or "dequantize" in operator_name(node)


class _Folding(TorchFunctionMode):
    """Hides calls on constants from the tracer, except for dequantize calls."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = pytree.tree_leaves((args, kwargs))
        if func in DEQUANTIZERS or any(
            isinstance(x, torch.SymInt) or not is_known(x) for x in inputs
        ):
            return func(*args, **(kwargs or {}))
        with untraced():
            return func(*args, **(kwargs or {}))
