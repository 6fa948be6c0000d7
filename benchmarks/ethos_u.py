"""Vela's estimates for quantport's output, beside those for ExecuTorch's own Arm backend.

Both compile the same graph, from Arm's quantizer, with the same channels-last input, for the same
accelerator, system and memory mode. The last columns use quantport's quantizer instead.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from itertools import product
from pathlib import Path

import torch
from executorch.backends.arm import quantizer as arm
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from networks import NETWORKS, network, samples
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import quantport as qp
from quantport.pytorch.quiet import quiet_libraries
from quantport.targets.ethos_u.vela import read_results

ARM_SCHEMES = {
    "a8w8": arm.get_symmetric_quantization_config,
    "a16w8": arm.get_symmetric_a16w8_quantization_config,
}
Figures = tuple[int, int]  # cycles, and bytes of SRAM


def arm_quantized(model: nn.Module, inputs: list[Tensor], target: str, scheme: str) -> nn.Module:
    quantizer = arm.EthosUQuantizer(EthosUCompileSpec(target))
    quantizer.set_global(ARM_SCHEMES[scheme]())
    exported = torch.export.export(model, (inputs[0],)).module(check_guards=False)
    prepared = prepare_pt2e(exported, quantizer)
    for x in inputs:
        prepared(x)
    return convert_pt2e(prepared)


def with_executorch(quantized: nn.Module, example: Tensor, target: str) -> Figures:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        spec = EthosUCompileSpec(target, extra_flags=["--verbose-performance"])
        edge = to_edge_transform_and_lower(
            torch.export.export(quantized, (example,)),
            partitioner=[EthosUPartitioner(spec.dump_intermediate_artifacts_to(folder))],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        calls = [str(node.target) for node in edge.exported_program().graph.nodes]
        if calls.count("executorch_call_delegate") != 1 or any("aten." in call for call in calls):
            sys.exit(f"ExecuTorch left work on the CPU, so the figures would not compare: {calls}")
        compiled = read_results(Path(folder, "output"), {})
    return compiled.cycles, compiled.sram


def with_quantport(quantized: nn.Module, example: Tensor, target: str) -> Figures:
    report = qp.compile(quantized, (example,), target=target).report()
    return report.cycles, report.ram


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--schemes", nargs="+", choices=ARM_SCHEMES, default=list(ARM_SCHEMES))
    parser.add_argument("--targets", nargs="+", default=["ethos-u55-128", "ethos-u85-256"])
    parser.add_argument("--channels-first", action="store_true", help="give both an NCHW input")
    args = parser.parse_args()

    sources = ("ExecuTorch", "quantport", "own quantizer")
    columns = [f"{source}: {figure}" for source in sources for figure in ("cycles", "SRAM")]
    print("| Target | Scheme | Network |", " | ".join(columns), "|")
    print("| --- " * 3 + "| ---: " * len(columns) + "|")
    worse = []
    for target, scheme, name in product(args.targets, args.schemes, args.networks):
        inputs = [x.contiguous() if args.channels_first else x for x in samples(name)]
        with quiet_libraries():
            shared = arm_quantized(network(name), inputs, target, scheme)
            theirs = with_executorch(shared, inputs[0], target)
            ours = with_quantport(shared, inputs[0], target)
            own = with_quantport(qp.quantize(network(name), inputs, scheme), inputs[0], target)
        cells = [target, scheme, name, *(f"{figure:,}" for figure in theirs + ours + own)]
        print("|", " | ".join(cells), "|", flush=True)
        if ours[0] > theirs[0] or ours[1] > theirs[1]:
            worse.append(" ".join(cells[:3]))
    if worse:
        sys.exit(f"quantport is behind on: {', '.join(worse)}")


if __name__ == "__main__":
    main()
