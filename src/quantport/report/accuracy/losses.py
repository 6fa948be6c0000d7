"""Runs the float and the quantized model side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from quantport.errors import QuantportError
from quantport.pytorch.nodes import written_state
from quantport.pytorch.origins import Snapshot
from quantport.report.accuracy.attribution import CAUSES, Unrounded
from quantport.report.accuracy.counterparts import Counterparts
from quantport.report.accuracy.ranges import RangeUse
from quantport.report.layers import Layer, Rounding
from quantport.report.replay import Calls, Replay
from quantport.report.tally import Tally

_DRAWS, _MOST_DRAWS_A_CALL = 128, 16  # the first leaves each share uncertain by an eighth of it


@dataclass
class Loss:
    """What quantizing does to one layer."""

    tally: Tally  # its result against the float model's, with the errors of all earlier layers
    range: RangeUse | None
    shares: dict[str, float] = field(default_factory=dict)  # of the outputs' noise, by cause


def measure_losses(
    program: ExportedProgram, layers: Sequence[Layer], origin: Snapshot | None, inputs: Calls
) -> tuple[dict[Layer, Loss], Calls]:
    """Also returns the float model's outputs. Without `origin`, the weights stay quantized."""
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
        ideal.append([unrounded.ideal[layer] for layer in unrounded.outer])
        for layer, loss in rounded.losses.items():
            loss.tally.add(unrounded.ideal[layer], rounded.results[layer])
    for layer, loss in rounded.losses.items():
        if loss.range and loss.range.is_exact:  # an earlier layer has paid for that rounding
            unrounded.noise[layer][1:] = 0
    total = sum(float(noise.sum()) for noise in unrounded.noise.values())
    for layer, loss in rounded.losses.items():
        loss.shares = dict(
            zip(CAUSES, (unrounded.noise[layer] / (total or 1)).tolist(), strict=True)
        )
    return rounded.losses, ideal


class _Rounded(Replay):
    """The quantized graph as it is."""

    def __init__(self, program: ExportedProgram, layers: Sequence[Layer]) -> None:
        super().__init__(program)
        self.losses = {x: Loss(Tally(x.step), RangeUse() if x.quantize else None) for x in layers}
        self.inner = {x.quantize or x.result: x for x in layers if not x.is_output}
        self.results: dict[Layer, Tensor] = {}  # in the last call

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
            grid = Rounding.of(node, self.env)
            use.add(self.env[layer.result], grid)
            self.results[layer] = grid.real(result.double())
        return result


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
