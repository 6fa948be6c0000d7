"""Checks each link from the user's PyTorch graph to the target's engine."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.export import ExportedProgram

from quantport.errors import QuantportError
from quantport.report.agreement import views
from quantport.report.agreement.drift import Drift
from quantport.report.agreement.locate import locate
from quantport.report.agreement.lockstep import Lockstep
from quantport.report.layers import Layer
from quantport.report.replay import Calls, Replay
from quantport.report.verification import Agreement, Departure
from quantport.targets.integer import IntegerBuild
from quantport.targets.interface import Build


@dataclass
class Findings:
    quantized: Calls  # the outputs of the user's graph in PyTorch
    actual: Calls  # and those of the target
    layers: dict[Layer, Agreement] = field(default_factory=dict)
    departure: Departure | None = None
    method: str = ""  # how the layers were seen


def walked_graph(build: Build) -> ExportedProgram:
    """The graph that the target was made from, whose names its steps bear."""
    if isinstance(build, IntegerBuild):
        return build.lowered.exported
    return build.request.program.exported


def check_target(build: Build, noise: Mapping[Layer, float], inputs: Calls) -> Findings:
    """`noise` has the layers of `walked_graph(build)`, and what quantizing leaves in each."""
    program, layers = build.request.program, list(noise)
    findings = Findings(list(map(Replay(program.original), inputs)), views.run(build, inputs))
    drift = Drift(program.exported, inputs, findings.quantized)
    lockstep = Lockstep(walked_graph(build), noise, build.outputs)
    if isinstance(build, IntegerBuild):
        _check_integers(build, layers, inputs, lockstep, findings)
    else:
        _check_runtime(build, layers, drift, lockstep, findings)
    findings.layers = lockstep.agreements()
    # Those checks started from the rewritten graph, which must still equal the user's.
    if excess := drift.excess(list(map(Replay(walked_graph(build)), inputs))):
        findings.departure = Departure(None, f"Once the operators are rewritten, {excess}.")
    return findings


def _check_integers(
    build: IntegerBuild,
    layers: Sequence[Layer],
    inputs: Calls,
    lockstep: Lockstep,
    findings: Findings,
) -> None:
    """Each layer of the IR must follow PyTorch's, and the target must equal the IR."""
    wrong = []
    for index, view in enumerate(views.traced(build, layers, inputs)):
        lockstep.compare(inputs[index], view)
        if not all(map(_identical, view.outputs, findings.actual[index])):
            wrong.append(index)
    findings.method = (
        "The target's layers are those of the integer IR, which it must equal bit for bit."
    )
    findings.departure = _departure(lockstep, "its lowering")
    if wrong and not findings.departure:
        findings.departure = locate(
            build, [views.encoded(build, x) for x in inputs[: wrong[0] + 1]]
        )


def _check_runtime(
    build: Build, layers: Sequence[Layer], drift: Drift, lockstep: Lockstep, findings: Findings
) -> None:
    """Each layer of a probed build must follow PyTorch's, and the build itself must follow that."""
    inputs, is_same = drift.inputs, True
    try:
        probed = views.probed(build, layers, inputs)
    except QuantportError as error:
        findings.method = f"Only the outputs are compared, since the layers cannot be seen: {error}"
        if excess := drift.excess(findings.actual):
            findings.departure = Departure(None, f"On the target, {excess}.")
        return
    for sample, view, actual in zip(inputs, probed, findings.actual, strict=True):
        lockstep.compare(sample, view)
        is_same = is_same and all(map(_identical, view.outputs, actual))
    findings.method = "The target's layers are read from a second build, which has them as outputs."
    findings.departure = _departure(lockstep, "its export or its kernel")
    if not (findings.departure or is_same) and (excess := drift.excess(findings.actual)):

        def is_right(count: int) -> bool:
            shown = views.probed(build, layers[:count], inputs)
            return not drift.excess([view.outputs for view in shown])

        count = bisect_left(range(len(layers)), True, key=is_right)
        cause = f"On the target, {excess}, though not in the second build."
        findings.departure = Departure(layers[count - 1].name if count else None, cause)


def _departure(lockstep: Lockstep, culprit: str) -> Departure | None:
    if not (found := lockstep.first_fault()):
        return None
    layer, fault = found
    return Departure(
        layer.name, f"Given the same input as in PyTorch, {fault}: {culprit} is at fault."
    )


def _identical(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and torch.allclose(x, y, rtol=0, atol=0, equal_nan=True)
