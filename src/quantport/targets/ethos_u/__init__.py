"""The Ethos-U targets: TOSA, compiled by Vela into one command stream.

`rules` adds what an NPU needs to the rewrites of the `tosa` target. `vela` runs the compiler,
`firmware` writes its result as C, and `pytorch.exporters.ethos_u` as a .pte. Calling the model
runs the graph that Vela was given on the TOSA reference model.
"""

import math
from dataclasses import replace

from quantport import ir
from quantport.errors import QuantportError
from quantport.targets.ethos_u.firmware import c_files
from quantport.targets.ethos_u.rules import U55_RULES, U55_SWEEPS, U85_RULES, U85_SWEEPS
from quantport.targets.ethos_u.vela import Compiled, Configuration, configure, family, run_vela
from quantport.targets.extras import require_extra
from quantport.targets.interface import Costs
from quantport.targets.tosa import TosaBuild
from quantport.targets.tosa.operator_rules import QUANTIZE
from quantport.targets.tosa.rewriter import legalize
from quantport.targets.tosa.translation import Translation


def legalize_for(accelerator: str, graph: ir.Graph) -> ir.Graph:
    """Rewrites `graph` for the NPU, and drops the inputs that nothing reads, as Vela would."""
    rules = (U85_RULES, U85_SWEEPS) if family(accelerator) == "u85" else (U55_RULES, U55_SWEEPS)
    legal = legalize(graph, *rules)
    for port in legal.outputs:
        if port.tensor.dtype == ir.FLOAT32:
            raise QuantportError(f"{port.name} is float, which no Ethos-U writes. {QUANTIZE}.")
    read = {*legal.readers(), *legal.sinks}
    return replace(legal, inputs=[port for port in legal.inputs if port.tensor in read])


def compile_for(configuration: Configuration, legal: ir.Graph, tosa: Translation) -> Compiled:
    compiled = run_vela(tosa, configuration)
    buffers = (*compiled.inputs, *compiled.outputs)
    sizes = [math.prod(buffer.shape) * buffer.element_size for buffer in buffers]
    expected = [x.nbytes for x in legal.sources + legal.sinks]
    if sizes != expected:
        raise QuantportError(
            f"Vela gave the inputs and outputs {sizes} bytes, where the model has {expected}. "
            "Remove outputs that only repeat an input or another output."
        )
    return compiled


class EthosUBuild(TosaBuild):
    def __post_init__(self) -> None:
        self.configuration = configure(self.request.target, self.request.options)
        super().__post_init__()
        self.compiled = compile_for(self.configuration, self.legal, self.tosa)

    def legalized(self) -> ir.Graph:
        return legalize_for(self.configuration.accelerator, self.graph)

    def files(self) -> dict[str, bytes]:
        require_extra("executorch", f"the .pte of target {self.request.target!r}")
        from quantport.pytorch.exporters.common import explained

        with explained(self.request.target):
            from quantport.pytorch.exporters import ethos_u  # ExecuTorch takes seconds to import

            program = ethos_u.program(self.graph, self.legal, self.request.target, self.compiled)
        return {
            **super().files(),
            **c_files(self.name, self.graph, self.legal, self.configuration, self.compiled),
            f"{self.name}.pte": program,
            f"{self.name}.vela.log": self.compiled.log,
        }

    def costs(self, measure: bool) -> Costs:
        compiled, (accelerator, _, system, mode) = self.compiled, self.configuration
        method = (
            f"Vela's estimates for {accelerator}, system {system}, memory mode {mode}; nothing was "
            "run on an NPU. Flash is the commands and the weights, and RAM is SRAM. A layer's "
            "constants are counted before Vela compresses them."
        )
        if compiled.fast_scratch_size or compiled.scratch_size > compiled.sram:
            method += (
                f" The scratch buffer takes another {compiled.scratch_size} bytes outside SRAM."
            )
        constants = dict(self.tosa.constant_bytes)  # a layer's first operation takes them all
        layers = [
            replace(op, flash=constants.pop(op.layer, 0))
            for op in compiled.operations
            if op.cycles  # Vela merged the operations with no cycles into others
        ]
        flash = len(compiled.commands) + len(compiled.weights)
        return Costs(method, layers, flash, compiled.sram, cycles=compiled.cycles)


build = EthosUBuild.of
