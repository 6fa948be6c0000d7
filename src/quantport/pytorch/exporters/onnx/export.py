"""Takes a program through PyTorch's ONNX exporter."""

from collections.abc import Sequence
from typing import Any

import onnxscript.optimizer
import torch
from onnxscript import ir
from torch.export import ExportedProgram

from quantport.pytorch.exporters.common import Editor, expand_adaptive_max, settle_weights
from quantport.pytorch.exporters.onnx.fusions import prevent_lossy_fusions
from quantport.pytorch.exporters.onnx.pools import expand_divisors, spell_out_ceil_mode
from quantport.pytorch.exporters.onnx.storage import fold_codes, pack_nibbles
from quantport.pytorch.nodes import layer_name
from quantport.pytorch.ops.onnx import TRANSLATIONS
from quantport.pytorch.speed import quick_onnx_export
from quantport.targets.interface import TensorSpec

OPSET = 21  # the first with int16, int4 and blocked scales
NEXT = ".next"  # ends the name of the output that holds a state's new value


def export(
    program: ExportedProgram, name: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> ir.Model:
    """Each state is an input that defaults to its first value, and an output after the model's."""
    editor = Editor(_unroll_projections(program))
    settle_weights(editor)
    expand_adaptive_max(editor)
    expand_divisors(editor)
    states = editor.return_state()
    with quick_onnx_export():
        exported = torch.onnx.export(
            editor.finish(),
            custom_translation_table=TRANSLATIONS,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert exported is not None
    model, graph = exported.model, exported.model.graph
    for node in graph:
        if origin := node.meta.get("node"):
            node.name = f"{layer_name(origin)}/{node.op_type}"
    graph.inputs.extend(graph.initializers[state] for state in states)
    spell_out_ceil_mode(graph)
    fold_codes(model)
    onnxscript.optimizer.optimize_ir(model)
    pack_nibbles(graph)
    prevent_lossy_fusions(graph)
    graph.name = name
    _name_ports(graph, inputs, outputs)
    tidy = ir.passes.Sequential(
        ir.passes.common.RemoveUnusedNodesPass(),
        ir.passes.common.NameFixPass(),
        ir.passes.common.ClearMetadataAndDocStringPass(),  # stack traces hold the user's paths
    )
    tidy(model)
    for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
        value.metadata_props.clear()
    return model


def _unroll_projections(program: ExportedProgram) -> ExportedProgram:
    """ONNX's LSTM has no `proj_size`."""
    lstm = torch.ops.aten.lstm.input
    calls: Any = program.graph.find_nodes(op="call_function", target=lstm)
    if all(len({state.meta["val"].shape[2] for state in node.args[1]}) == 1 for node in calls):
        return program
    with torch.backends.mkldnn.flags(enabled=False):
        return program.run_decompositions({lstm: torch.export.default_decompositions()[lstm]})


def _name_ports(
    graph: ir.Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> None:
    for values, specs in ((graph.inputs, inputs), (graph.outputs, outputs)):
        for value, spec in zip(values, specs, strict=False):
            value.name, value.shape = spec.name, ir.Shape(spec.shape)
    states = graph.inputs[len(inputs) :]
    for state, value in zip(states, graph.outputs[len(outputs) :], strict=True):
        value.name = f"{state.name}{NEXT}"
    ports = {*graph.inputs, *graph.outputs}
    for node in graph:
        for value in set(node.outputs) - ports:
            if value.shape is not None and not value.shape.is_static():
                value.shape = None  # in the exporter's symbols; a runtime infers it again
