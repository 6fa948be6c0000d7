"""Reductions along axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from quantport.lowering.normalization import variance, vector_norm
from quantport.lowering.reduction import arg_extreme, cumulative_sum, extreme, mean, product, total
from quantport.lowering.softmax import log_sum_exp
from quantport.lowering.values import Value
from quantport.pytorch.rules.builder import NodeBuilder, Rules, aten


def _any(
    b: NodeBuilder, x: Value, dims: Sequence[int] | int | None = None, *_: Any, least: bool = False
) -> Value:
    if b.node.all_input_nodes[0].meta["val"].dtype != torch.bool:
        raise b.refusal("its input is not boolean", "Compare it first, as in x != 0")
    return extreme(b, x, [dims] if isinstance(dims, int) else dims, least=least)


def _with_index(b: NodeBuilder, x: Value, axis: int, _: bool, least: bool = False) -> list[Value]:
    return [extreme(b, x, [axis], least=least), arg_extreme(b, x, axis, least=least)]


def _variance(
    b: NodeBuilder, x: Value, dims: Any, correction: float | None, _: bool, root: bool = False
) -> Value:
    return variance(b, x, dims, 1 if correction is None else correction, root)


# `keepdim` shows in the shape of the result, and `dtype` in the type that `b.cast` gives.
RULES: Rules = {
    aten.mean.default: lambda b, x, _: mean(b, x),
    aten.mean.dim: lambda b, x, dims, *_: mean(b, x, dims),
    aten.sum.default: lambda b, x, _: total(b, b.cast(x)),
    aten.sum.dim_IntList: lambda b, x, dims, *_: total(b, b.cast(x), dims),
    aten.cumsum.default: lambda b, x, dim, _: cumulative_sum(b, b.cast(x), dim),
    aten.prod.default: lambda b, x, _: product(b, b.cast(x)),
    aten.prod.dim_int: lambda b, x, dim, *_: product(b, b.cast(x), dim),
    aten.max.default: extreme,
    aten.min.default: partial(extreme, least=True),
    aten.amax.default: lambda b, x, dims, _: extreme(b, x, dims),
    aten.amin.default: lambda b, x, dims, _: extreme(b, x, dims, least=True),
    aten.argmax.default: lambda b, x, dim, _: arg_extreme(b, x, dim),
    aten.argmin.default: lambda b, x, dim, _: arg_extreme(b, x, dim, least=True),
    aten.max.dim: _with_index,
    aten.min.dim: partial(_with_index, least=True),
    (aten.any.default, aten.any.dim, aten.any.dims): _any,
    (aten.all.default, aten.all.dim, aten.all.dims): partial(_any, least=True),
    (aten.var.correction, aten.var.dim): _variance,
    (aten.std.correction, aten.std.dim): partial(_variance, root=True),
    aten.linalg_vector_norm.default: lambda b, x, order, dims, *_: vector_norm(b, x, order, dims),
    aten.logsumexp.default: lambda b, x, dims, _: log_sum_exp(b, x, dims),
}
