"""Imports the libraries that define quantized operators, and explains their failures."""

import re
import typing
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

from quantport.errors import QuantportError
from quantport.pytorch.compat import OpOverload, dispatch_dump, registered_schemas
from quantport.pytorch.quiet import quiet_libraries


def defined_operators(*namespaces: str) -> list[str]:
    """Every overload that the process has, such as `cadence::quantized_linear.per_tensor`."""
    schemas = (x for x in registered_schemas() if x.name.split("::")[0] in namespaces)
    return sorted(f"{x.name}.{x.overload_name}".removesuffix(".") for x in schemas)


def overload_named(name: str) -> OpOverload:
    namespace, operator, overload = re.split(r"::|\.", name if "." in name else f"{name}.default")
    return getattr(getattr(getattr(torch.ops, namespace), operator), overload)


def load_torchao() -> None:
    _import("torchao.quantization")


def load_executorch() -> None:
    """Defines ExecuTorch's operators, then their out variants from C++, then Cadence's."""
    _import("executorch.exir")
    _load_out_variants()
    # Cadence's passes import `typing.override`, which came with Python 3.12.
    with patch.object(typing, "override", vars(typing).get("override", lambda f: f), create=True):
        _import("executorch.backends.cadence.aot.ops_registrations")
        _import("executorch.backends.cadence.aot.fuse_ops")


def _import(module: str) -> None:
    try:
        with quiet_libraries():
            import_module(module)
    except RuntimeError as error:
        if not (clash := re.search(r"operator \((\S+?)\(|namespace (\w+);", str(error))):
            raise
        places = re.findall(r"registered at (\S+?:\d+)", str(error))
        rival = places[-1] if clash[1] else places[0]
        raise _clash(clash[1] or f"the namespace {clash[2]}", rival, module) from error


@cache
def _load_out_variants() -> None:
    """ExecuTorch's own loader hides its failures, and aborts if a variant is defined already."""
    roots = import_module("executorch.kernels").__path__
    found = (path for root in roots for path in Path(root).rglob("*quantized_ops_aot_lib.*"))
    if not (library := next(found, None)):
        raise QuantportError(
            "this ExecuTorch has no quantized_ops_aot_lib, which defines the out variants. Install "
            "its wheel, or build it with EXECUTORCH_BUILD_KERNELS_QUANTIZED_AOT=ON."
        )
    if str(library.resolve()) in torch.ops.loaded_libraries:
        return
    contents = library.read_bytes()  # the library holds each of its schemas as text
    for name in defined_operators("quantized_decomposed"):
        if name.endswith("out") and f"{name.partition('::')[2]}(".encode() in contents:
            owner = re.search(r"debug: (?:registered at )?(.*)", dispatch_dump(name))
            raise _clash(name, owner[1] if owner else "another library", library)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise QuantportError(
            f"ExecuTorch's out variants do not load: {error.__cause__ or error}. Install the "
            f"release of ExecuTorch that was built for torch {torch.__version__}."
        ) from error


def _clash(name: str, rival: str, owner: object) -> QuantportError:
    return QuantportError(
        f"{name} is defined by {rival}, and ExecuTorch's {owner} must define it too. Remove the "
        "first definition, or move it to a namespace of its own."
    )
