"""Runs a build so that its inner tensors show: through the IR, or as further outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from quantport import ir
from quantport.pytorch.capture import Program
from quantport.pytorch.compat import pytree
from quantport.pytorch.conversion import decoded, encoded
from quantport.pytorch.exporters.common import Editor
from quantport.pytorch.judge.replay import to_numpy
from quantport.pytorch.layers import QdqLayer
from quantport.pytorch.nodes import arguments
from quantport.pytorch.samples import Inputs
from quantport.pytorch.walk import Lowered
from quantport.targets import find_target
from quantport.targets.integer import in_port_order
from quantport.targets.interface import Build

_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


class Activations(NamedTuple):
    """One call. `inner` has a layer's codes, or its floats if it has no fixed scale."""

    outputs: list[np.ndarray]
    inner: dict[QdqLayer, Tensor]


def real_outputs(program: Program, build: Build, results: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list(map(to_numpy, decoded(program, build, results)))


def traced(
    program: Program,
    build: Build,
    lowered: Lowered,
    layers: Sequence[QdqLayer],
    inputs: Sequence[Inputs],
) -> Iterator[Activations]:
    """What the IR computes, before any pass."""
    graph, interpreter = lowered.graph, ir.Interpreter(lowered.graph)
    for sample in inputs:
        trace = interpreter.trace(in_port_order(graph, encoded(build, sample)))
        inner = {}
        for layer in layers:
            if layer.quantize and (held := lowered.codes.get(layer.quantize)):
                inner[layer] = torch.tensor(trace[held.tensor]).long() - held.qparams.zero_point
            elif not (layer.is_static or layer.is_output) and layer.result in lowered.floats:
                inner[layer] = torch.tensor(trace[lowered.floats[layer.result]])
        outputs = [trace[port.tensor] for port in graph.outputs]
        yield Activations(real_outputs(program, build, outputs), inner)


def probed(
    program: Program, build: Build, layers: Sequence[QdqLayer], inputs: Sequence[Inputs]
) -> Iterator[Activations]:
    """What the same target computes when it is built with `layers` as further outputs."""
    shown = [x for x in layers if not x.is_output and (x.step or not x.is_static)]
    edited, count = _with_outputs(program, shown), len(build.outputs)
    other = find_target(build.request.target).build(edited, build.request)

    def run(sample: Inputs) -> Activations:
        results = decoded(edited, other, other.run(encoded(other, sample)))
        inner = dict(zip(shown, map(_held, shown, results[count:]), strict=True))
        return Activations(list(map(to_numpy, results[:count])), inner)

    return map(run, inputs)


def _held(layer: QdqLayer, real: Tensor) -> Tensor:
    if layer.quantize is None or layer.is_dynamic:
        return real
    _, scale, zero_point, *_ = arguments(layer.quantize)
    return (real.double() / scale).round().long() + zero_point


def _with_outputs(program: Program, layers: Sequence[QdqLayer]) -> Program:
    """Each layer is output as real numbers, since exporters store codes in ways of their own."""
    editor = Editor(program.exported)
    copies = dict(zip(program.exported.graph.nodes, editor.graph.nodes, strict=True))
    output: Any = editor.graph.output_node()
    for layer in layers:
        with editor.before(copies[layer.result]), editor.graph.inserting_before(output):
            if layer.quantize and layer.is_static:
                parameters = arguments(layer.quantize)[1:]
                node = editor.call(_DEQUANTIZE, copies[layer.quantize], *parameters)
            else:
                node = editor.call(torch.ops.aten.clone.default, copies[layer.result])
        output.args = ((*output.args[0], node),)
        spec = OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None)
        editor.output_specs.append(spec)
    signature: Any = editor.calls[0].signature
    signature.out_spec = pytree.tree_structure((0,) * (len(program.output_dtypes) + len(layers)))
    edited = editor.finish()
    return replace(program, original=edited, exported=edited)
