"""The script of the worker that runs ExecuTorch's runtime. It imports nothing of quantport."""

from typing import Any

import torch
from executorch.runtime import Runtime

# isort: split
import executorch.kernels.quantized  # noqa: F401  (needs the runtime's library loaded)

runtime = Runtime.get()
loaded: dict[int, Any] = {}


def operators() -> set[str]:
    return runtime.operator_registry.operator_names


def load(key: int, data: bytes, released: list[int]) -> None:
    for old in released:
        loaded.pop(old, None)
    program = runtime.load_program(data)
    loaded[key] = program, program.load_method("forward")


def run(key: int, inputs: list[Any]) -> list[Any]:
    tensors = [torch.from_numpy(x).clone(memory_format=torch.contiguous_format) for x in inputs]
    return [y.numpy() for y in loaded[key][1].execute(tensors)]
