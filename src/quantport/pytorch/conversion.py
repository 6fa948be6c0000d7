"""Converts between PyTorch's view of an input or output and the device's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantport.errors import QuantportError
from quantport.pytorch.capture import Program
from quantport.pytorch.samples import as_tensor
from quantport.targets.interface import Build, TensorSpec


def encoded(build: Build, inputs: Sequence[Any]) -> list[np.ndarray]:
    return list(map(to_device, inputs, build.inputs))


def decoded(program: Program, build: Build, results: Sequence[np.ndarray]) -> list[Tensor]:
    return list(map(from_device, results, build.outputs, program.output_dtypes))


def to_device(given: Any, spec: TensorSpec) -> np.ndarray:
    x = as_tensor(given, f"input {spec.name!r}")
    spec.check_shape(x.shape)
    is_real = spec.scale is not None or spec.dtype.is_floating_point
    if x.is_floating_point() != is_real:
        wanted = "floats" if is_real else "integers"
        raise QuantportError(
            f"input {spec.name!r} is {x.dtype}. Pass {wanted}, as to the PyTorch model."
        )
    if spec.scale is not None:
        if x.isnan().any():
            raise QuantportError(f"input {spec.name!r} holds NaN, which has no code. Remove it.")
        limits = torch.iinfo(spec.dtype)
        codes = torch.round(x.float() * (1 / spec.scale)) + (spec.zero_point or 0)
        x = codes.clamp(limits.min, limits.max)
    elif not is_real and not torch.equal(x.to(spec.dtype).to(x.dtype), x):
        raise QuantportError(
            f"input {spec.name!r} does not fit {spec.dtype}. Keep it in that range."
        )
    return x.to(spec.dtype).numpy()


def from_device(result: np.ndarray, spec: TensorSpec, dtype: torch.dtype) -> Tensor:
    y = torch.from_numpy(np.array(result, order="C"))
    if spec.scale is not None:
        y = (y.float() - (spec.zero_point or 0)) * spec.scale
    return y.to(dtype)
