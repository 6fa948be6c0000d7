"""Operators that only move elements: each is a copy between strided views.

An instruction set that can copy faster gives these kernels its own `copy`.
"""

import math
from collections.abc import Callable, Sequence

from quantport import ir
from quantport.codegen.kernel import Code, names
from quantport.codegen.loops import WORTH_UNROLLING, View, copy, nest
from quantport.codegen.syntax import block, number
from quantport.codegen.unit import Unit

Copy = Callable[..., str]  # as `loops.copy`


def transpose(op: ir.Transpose, node: ir.Node, unit: Unit, copy: Copy = copy) -> Code:
    strides = View.dense("input", node.inputs[0].shape).strides
    return Code("transpose", _fill(copy, node, View("input", tuple(strides[a] for a in op.order))))


def slice_axes(op: ir.Slice, node: ir.Node, unit: Unit, copy: Copy = copy) -> Code:
    source = _from(View.dense("input", node.inputs[0].shape), [kept.start for kept in op.ranges])
    strides = (stride * kept.step for stride, kept in zip(source.strides, op.ranges, strict=True))
    return Code("slice", _fill(copy, node, source._replace(strides=tuple(strides))))


def pad(op: ir.Pad, node: ir.Node, unit: Unit, copy: Copy = copy) -> Code:
    result = node.output
    value = number(result.dtype.type(op.value).item())
    unroll = result.size >= WORTH_UNROLLING
    border = nest(result.shape, [_output(node)], lambda at: f"{at[0]} = {value};", unroll=unroll)
    inside = _place(copy, node, "input", node.inputs[0], [before for before, _ in op.padding])
    return Code("pad", f"{border}\n{inside}")


def concat(op: ir.Concat, node: ir.Node, unit: Unit, copy: Copy = copy) -> Code:
    corner, copies = [0] * node.output.rank, []
    for name, x in zip(names("input", node.inputs), node.inputs, strict=True):
        copies.append(_place(copy, node, name, x, corner))
        corner[op.axis] += x.shape[op.axis]
    return Code("concat", "\n".join(copies))


def gather(op: ir.Gather, node: ir.Node, unit: Unit, copy: Copy = copy) -> Code:
    x, indices = node.inputs
    before, size = math.prod(x.shape[: op.axis]), x.shape[op.axis]
    row = math.prod(x.shape[op.axis + 1 :])
    source = View(f"(input0 + picked * {row})", (size * row, 1))
    target = View(f"(output + k * {row})", (indices.size * row, 1))
    body = f"const int32_t picked = qp_clamp(input1[k], 0, {size - 1});\n"
    # Only rows of whole words start on a word, whichever is picked.
    body += copy((before, row), x.dtype, source, target, aligned=row * x.dtype.itemsize % 4 == 0)
    return Code("gather", block(f"for (int k = 0; k < {indices.size}; k++)", body))


def _output(node: ir.Node) -> View:
    return View.dense("output", node.output.shape)


def _from(view: View, corner: Sequence[int]) -> View:
    return view._replace(offset=sum(map(math.prod, zip(corner, view.strides, strict=True))))


def _fill(copy: Copy, node: ir.Node, source: View) -> str:
    return copy(node.output.shape, node.output.dtype, source, _output(node))


def _place(copy: Copy, node: ir.Node, name: str, x: ir.Tensor, corner: Sequence[int]) -> str:
    return copy(x.shape, x.dtype, View.dense(name, x.shape), _from(_output(node), corner))
