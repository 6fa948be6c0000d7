"""Runs a build so that its inner tensors show: through the IR, or as further outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from quantport import ir
from quantport.pytorch.capture import arguments
from quantport.pytorch.compat import pytree
from quantport.pytorch.conversion import from_device, to_device
from quantport.pytorch.exporters.common import Editor
from quantport.report.layers import Layer
from quantport.report.replay import Calls
from quantport.targets import find_target
from quantport.targets.integer import IntegerBuild, in_port_order
from quantport.targets.interface import Build

_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


class View(NamedTuple):
    """One call. `inner` has a layer's codes, or its floats if it has no fixed scale."""

    outputs: list[Tensor]
    inner: dict[Layer, Tensor]


def run(build: Build, inputs: Calls) -> list[list[Tensor]]:
    """The samples in order from the initial state. The build is reset afterwards."""
    build.reset()
    try:
        return [decoded(build, build.run(encoded(build, sample))) for sample in inputs]
    finally:
        build.reset()


def encoded(build: Build, sample: Sequence[Tensor]) -> list[np.ndarray]:
    return list(map(to_device, sample, build.inputs))


def decoded(build: Build, results: Sequence[np.ndarray]) -> list[Tensor]:
    return list(map(from_device, results, build.outputs, build.request.program.output_dtypes))


def traced(build: IntegerBuild, layers: Sequence[Layer], inputs: Calls) -> Iterator[View]:
    """What the IR computes, before any pass."""
    graph, codes, floats = build.lowered.graph, build.lowered.codes, build.lowered.floats
    interpreter = ir.Interpreter(graph)
    for sample in inputs:
        trace = interpreter.trace(in_port_order(graph, encoded(build, sample)))
        inner = {}
        for layer in layers:
            if layer.quantize and (held := codes.get(layer.quantize)):
                inner[layer] = torch.tensor(trace[held.tensor]).long() - held.grid.zero_point
            elif not (layer.is_static or layer.is_output) and layer.result in floats:
                inner[layer] = torch.tensor(trace[floats[layer.result]])
        yield View(decoded(build, [trace[port.tensor] for port in graph.outputs]), inner)


def probed(build: Build, layers: Sequence[Layer], inputs: Calls) -> Iterator[View]:
    """What the same target computes when it is built with `layers` as further outputs."""
    shown = [x for x in layers if not x.is_output and (x.step or not x.is_static)]
    other, count = _with_outputs(build, shown), len(build.outputs)

    def view(sample: Sequence[Tensor]) -> View:
        results = decoded(other, other.run(encoded(other, sample)))
        return View(
            results[:count], dict(zip(shown, map(_held, shown, results[count:]), strict=True))
        )

    return map(view, inputs)


def _held(layer: Layer, real: Tensor) -> Tensor:
    if layer.quantize is None or layer.is_dynamic:
        return real
    _, scale, zero_point, *_ = arguments(layer.quantize)
    return (real.double() / scale).round().long() + zero_point


def _with_outputs(build: Build, layers: Sequence[Layer]) -> Build:
    """Each gets a dequantize of its own: exporters store codes as they like, but not reals."""
    program = build.request.program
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
    signature.out_spec = pytree.tree_structure((0,) * (len(build.outputs) + len(layers)))
    edited = editor.finish()
    request = replace(build.request, program=replace(program, original=edited, exported=edited))
    return find_target(request.target).build(request)
