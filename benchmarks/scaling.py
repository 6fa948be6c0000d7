"""How the time and memory of quantizing and compiling grow with a model's layers and weights.

Each size runs in a new process, after a small model has paid for the imports. The last line sets
the time to compile `vww` against that of one `torch.export.export`.
"""

import argparse
import gc
import resource
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from networks import network, samples
from torch import nn

import quantport as qp

SIZES = [(20, 16), (200, 16), (2000, 16), (4, 160), (4, 500), (4, 1580)]  # layers and width


def seconds(layers: int, width: int, target: str) -> tuple[float, float]:
    blocks = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers))
    model, batch = nn.Sequential(*blocks).eval(), torch.randn(8, width)
    start = time.process_time()
    quantized = qp.quantize(model, [batch])
    middle = time.process_time()
    qp.compile(quantized, (batch[:1],), target=target)
    return middle - start, time.process_time() - middle


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(layers: int, width: int, target: str) -> str:
    torch.set_num_threads(1)
    seconds(2, 4, target)
    before = peak_megabytes()
    quantizing, compiling = seconds(layers, width, target)
    figures = f"{quantizing:.1f} s | {compiling:.1f} s | {peak_megabytes() - before:,.0f} MB"
    return f"| {layers:,} | {layers * width**2:,} | {figures} |"


def against_export(target: str) -> str:
    """Each task runs once, since a second `compile` would find its kernels tuned already."""
    torch.set_num_threads(1)
    seconds(2, 4, target)
    model, inputs = network("vww"), samples("vww")
    quantized, example = qp.quantize(model, inputs), (inputs[0],)
    compiling, exporting, exporting_float = (
        timeit.timeit(task, gc.enable, time.process_time, number=1)
        for task in (
            lambda: qp.compile(quantized, example, target=target),
            lambda: torch.export.export(quantized, example),
            lambda: torch.export.export(model, example),
        )
    )
    return (
        f"`compile` of vww takes {compiling:.2f} s: {compiling / exporting:.1f} exports of the "
        f"quantized model, or {compiling / exporting_float:.1f} of the float model."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cortex-m4")
    target = parser.parse_args().target
    print("| Layers | Weights | `quantize` | `compile` | Added memory |\n" + "| ---: " * 5 + "|")
    for layers, width in SIZES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, layers, width, target).result(), flush=True)
    print(f"\n{against_export(target)}")


if __name__ == "__main__":
    main()
