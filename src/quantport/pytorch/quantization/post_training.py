"""Post-training quantization: export, calibrate, convert."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from quantport.errors import QuantportError
from quantport.pytorch import samples
from quantport.pytorch.compat import blaming_versions
from quantport.pytorch.limits import check_model, check_program, check_results
from quantport.pytorch.nodes import first_operand, is_state_update
from quantport.pytorch.origins import remember_origin
from quantport.pytorch.quantization import capture
from quantport.pytorch.quantization.calling import Signature
from quantport.pytorch.quantization.exported import float_module, slots_of
from quantport.pytorch.quantization.graphs import stored
from quantport.pytorch.quantization.observers import ActivationObserver
from quantport.pytorch.quantization.overrides import Selector
from quantport.pytorch.quantization.quantizer import DEFAULT_GROUP_SIZE, DEFAULT_RANGES, Quantizer
from quantport.pytorch.speed import quick_naming

_WHAT = "the calibration data"


@blaming_versions("torch", "torchao")
def quantize(
    model: nn.Module | ExportedProgram,
    calibration: samples.Samples,
    scheme: str = "a8w8",
    *,
    overrides: Mapping[Selector, str] | None = None,
    ranges: str = DEFAULT_RANGES,
    group_size: int = DEFAULT_GROUP_SIZE,
) -> GraphModule:
    """Returns a quantized copy of `model`: an ordinary PT2E module that PyTorch can call.

    Args:
        model: a float module in eval mode, or its exported program.
        calibration: typical inputs: an iterable of tensors or tuples such as a `DataLoader`, one
            stack of samples, or the path of a data file. Trailing labels are ignored.
        scheme, overrides, ranges, group_size: as for `Quantizer`.
    """
    quantizer = Quantizer(scheme, overrides=overrides, ranges=ranges, group_size=group_size)
    items: Iterable[samples.Item]
    if isinstance(model, ExportedProgram):
        check_program(model)
        program = model
        items = samples.items(calibration, [slot.name for slot in slots_of(model)], _WHAT)
    elif isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        check_model(model)
        names, required, _ = Signature.of(model)
        rest = samples.items(calibration, names, _WHAT, required)
        first = next(rest)
        program, items = capture.export(model, first), chain([first], rest)
    else:
        raise QuantportError(
            f"quantize takes an nn.Module or an ExportedProgram, not {type(model).__name__}"
        )
    check_results(program.graph)
    batches = samples.batches(items, slots_of(program))
    # Our rewrites come first, since prepare_pt2e folds every batch norm, even where that is wrong.
    module = quantizer.transform_for_annotation(float_module(program))
    with quick_naming():
        prepared = prepare_pt2e(module, quantizer)
    has_ranges = any(isinstance(each, ActivationObserver) for each in prepared.modules())
    _calibrate(prepared, batches if has_ranges else islice(batches, 1))  # weights need one run
    with quick_naming():
        converted = convert_pt2e(prepared)
    # A new module takes only the tensors that the graph still reads.
    quantized = GraphModule(converted, converted.graph).eval().requires_grad_(False)
    remember_origin(quantized, program)
    return quantized


@torch.no_grad()
def _calibrate(prepared: GraphModule, batches: Iterable[samples.Inputs]) -> None:
    """Runs the batches in order, then puts any state back as it was."""
    state = [first_operand(node) for node in prepared.graph.nodes if is_state_update(node)]
    tensors = [stored(prepared, node) for node in state if node.op == "get_attr"]
    before = [(x, x.clone()) for x in tensors]
    # A program exported with a number or a flag among its inputs has that value built in.
    inputs = [node.meta.get("val") for node in prepared.graph.find_nodes(op="placeholder")]
    interpreter = Interpreter(prepared)
    interpreter.extra_traceback = False
    for batch in batches:
        given = iter(batch)
        values = [next(given) if isinstance(value, Tensor) else value for value in inputs]
        try:
            interpreter.run(*values, enable_io_processing=False)
        except (RuntimeError, IndexError) as error:
            raise QuantportError(
                f"the model fails on {_WHAT}: {error}; check the samples' shapes and values"
            ) from error
    for tensor, value in before:
        tensor.copy_(value)
