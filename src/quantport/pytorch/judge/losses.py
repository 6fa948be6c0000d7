"""Runs the float and the quantized model side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from quantport.accuracy.losses import CAUSES, Loss
from quantport.accuracy.ranges import RangeUse
from quantport.accuracy.tally import Calls, Tally
from quantport.errors import QuantportError
from quantport.pytorch.judge.attribution import Unrounded
from quantport.pytorch.judge.counterparts import Counterparts
from quantport.pytorch.judge.replay import Replay, to_numpy
from quantport.pytorch.layers import QdqLayer, Rounding
from quantport.pytorch.nodes import written_state
from quantport.pytorch.origins import Snapshot
from quantport.pytorch.samples import Inputs

_DRAWS, _MOST_DRAWS_A_CALL = 128, 16  # 128 draws leave each share uncertain by an eighth


def measure_losses(
    program: ExportedProgram,
    layers: Sequence[QdqLayer],
    origin: Snapshot | None,
    inputs: Sequence[Inputs],
) -> tuple[dict[QdqLayer, Loss], Calls]:
    """The losses, and the float model's outputs. Without `origin`, weights stay quantized."""
    floats = Counterparts(_in_state_of(program, origin), layers) if origin else None
    unrounded, rounded = Unrounded(program, layers, floats), _Rounded(program, layers)
    draws = min(-(-_DRAWS // len(inputs)), _MOST_DRAWS_A_CALL)
    stride = max(len(inputs) // _DRAWS, 1)  # data is often sorted by class
    ideal = []
    for index, sample in enumerate(inputs):
        outputs = _float_outputs(floats, sample) if floats else None
        shapes = [y.shape for y in rounded.record(sample)]
        if outputs is not None and [y.shape for y in outputs] != shapes:
            raise _other_model(f"returns shapes {[tuple(y.shape) for y in outputs]}")
        unrounded.follow(sample, outputs, 0 if index % stride else draws)
        ideal.append([to_numpy(unrounded.ideal[layer]) for layer in unrounded.outer])
        for layer, loss in rounded.losses.items():
            loss.tally.add(to_numpy(unrounded.ideal[layer]), to_numpy(rounded.results[layer]))
    for layer, loss in rounded.losses.items():
        if loss.range and loss.range.is_exact:  # an earlier layer has paid for that rounding
            unrounded.noise[layer][1:] = 0
    total = sum(float(noise.sum()) for noise in unrounded.noise.values())
    for layer, loss in rounded.losses.items():
        shares = unrounded.noise[layer] / (total or 1)
        loss.shares = dict(zip(CAUSES, shares.tolist(), strict=True))
    return rounded.losses, ideal


class _Rounded(Replay):
    """The quantized graph as it is."""

    def __init__(self, program: ExportedProgram, layers: Sequence[QdqLayer]) -> None:
        super().__init__(program)
        self.losses = {layer: _no_loss(layer) for layer in layers}
        self.inner = {x.quantize or x.result: x for x in layers if not x.is_output}
        self.results: dict[QdqLayer, Tensor] = {}  # in the last call

    def record(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self(inputs)
        self.results |= zip((x for x in self.losses if x.is_output), outputs, strict=True)
        return outputs

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if not (layer := self.inner.get(node)):
            return result
        self.results[layer] = result
        if use := self.losses[layer].range:
            qparams, real = Rounding.of(node, self.env), self.env[layer.result].double()
            zero = float(torch.as_tensor(qparams.zero_point).double().mean())
            use.add(
                to_numpy(qparams.steps(real)), to_numpy(real == 0), qparams.low, qparams.high, zero
            )
            self.results[layer] = qparams.real(result.double())
        return result


def _no_loss(x: QdqLayer) -> Loss:
    use = RangeUse() if x.quantize else None
    return Loss(x.name, x.module, x.bits, x.weight_bits, x.is_dynamic, Tally(x.step), use)


def _in_state_of(program: ExportedProgram, origin: Snapshot) -> Snapshot:
    """The quantized model may have run between being quantized and being compiled."""
    stored, tensors = {**program.state_dict, **program.constants}, dict(origin.tensors)
    for name in tensors.keys() & written_state(program).values():
        if (tensors[name].shape, tensors[name].dtype) == (stored[name].shape, stored[name].dtype):
            tensors[name] = stored[name]
    return Snapshot(origin.program, tensors)


def _float_outputs(floats: Counterparts, sample: Sequence[Tensor]) -> list[Tensor]:
    try:
        return floats(sample)
    except (RuntimeError, IndexError) as error:
        raise _other_model(f"fails on the samples ({str(error).splitlines()[0]})") from error


def _other_model(sign: str) -> QuantportError:
    return QuantportError(
        f"the float model {sign}, unlike the quantized one. Give the model that was quantized, "
        "exported for the same shapes."
    )
