"""Checks each link from the user's PyTorch graph to the target's engine."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from quantport import ir
from quantport.errors import QuantportError
from quantport.frontend import Program
from quantport.report.locate import identical, locate, outputs_of
from quantport.report.lockstep import Lockstep
from quantport.report.replay import Jittered, Replay
from quantport.report.tally import NEGLIGIBLE, Tally
from quantport.report.verification import Agreement, Departure, Verification
from quantport.targets.conversion import from_device, to_device
from quantport.targets.integer import IntegerBuild, in_port_order
from quantport.targets.interface import Build

Calls = Sequence[Sequence[Tensor]]  # the inputs, or the outputs, of each call in turn
DeviceCalls = Sequence[Sequence[np.ndarray]]

_JITTERED_RUNS = 4
_MARGIN = 2  # on the noise power of the worst of them


def verify(program: Program, build: Build, samples: Iterable[Sequence[Tensor]]) -> Verification:
    """Runs the samples in order from the initial state, and resets the build afterwards."""
    inputs = list(samples)
    if not inputs:
        raise QuantportError("there are no samples to verify with. Give at least one.")
    fed = [list(map(to_device, sample, build.inputs)) for sample in inputs]
    results = _run(build, fed)
    expected = list(map(Replay(program.original), inputs))
    actual = [_decoded(program, build, result) for result in results]
    outputs = tuple(tally.agreement() for tally in _tallies(build, expected, actual))

    layers: tuple[Agreement, ...] = ()
    if isinstance(build, IntegerBuild):
        layers, departure = _check_layers(program, build, inputs, fed, results)
        # That started from the rewritten graph, so it remains to compare that with the user's.
        rewritten = list(map(Replay(build.lowered.exported), inputs))
        departure = _check_outputs(program, build, inputs, expected, rewritten) or departure
    else:
        departure = _check_outputs(program, build, inputs, expected, actual)
    return Verification(len(inputs), outputs, layers, departure)


def _run(build: Build, fed: DeviceCalls) -> DeviceCalls:
    build.reset()
    results = [[np.array(y) for y in build.run(inputs)] for inputs in fed]
    build.reset()
    return results


def _check_layers(
    program: Program, build: IntegerBuild, inputs: Calls, fed: DeviceCalls, results: DeviceCalls
) -> tuple[tuple[Agreement, ...], Departure | None]:
    """Each layer of the IR must follow PyTorch's, and the target must equal the IR."""
    graph = build.lowered.graph
    interpreter, lockstep = ir.Interpreter(graph), Lockstep(build.lowered)
    wrong = []
    for index, sample in enumerate(inputs):
        trace = interpreter.trace(in_port_order(graph, fed[index]))
        reference = outputs_of(graph, trace)
        lockstep.compare(sample, trace, _decoded(program, build, reference))
        if not identical(reference, results[index]):
            wrong.append(index)
    departure = lockstep.departure() or (locate(build, fed[: wrong[0] + 1]) if wrong else None)
    return lockstep.agreements(), departure


def _check_outputs(
    program: Program, build: Build, inputs: Calls, expected: Calls, actual: Calls
) -> Departure | None:
    """With no view of the layers, the yardstick is how far rounding moves this model's outputs."""
    tallies = _tallies(build, expected, actual)
    if not any(tally.different for tally in tallies):
        return None
    steady = list(map(Replay(program.exported), inputs))
    jittered = [
        _tallies(build, steady, list(map(Jittered(program.exported, seed), inputs)))
        for seed in range(_JITTERED_RUNS)
    ]
    for dtype, tally, *yardsticks in zip(program.output_dtypes, tallies, *jittered, strict=True):
        if dtype.is_floating_point:
            allowed = max(NEGLIGIBLE**2 * tally.signal, *(other.noise for other in yardsticks))
            departs = tally.noise > _MARGIN * allowed
        else:
            departs = tally.different > _MARGIN * max(other.different for other in yardsticks)
        if departs:
            return Departure(None, f"{tally.name} differs by more than rounding explains.")
    return None


def _decoded(program: Program, build: Build, results: Sequence[np.ndarray]) -> list[Tensor]:
    return list(map(from_device, results, build.outputs, program.output_dtypes))


def _tallies(build: Build, expected: Calls, actual: Calls) -> list[Tally]:
    tallies = [Tally(spec.name, spec.scale) for spec in build.outputs]
    for calls in zip(expected, actual, strict=True):
        for tally, x, y in zip(tallies, *calls, strict=True):
            tally.add(x, y)
    return tallies
