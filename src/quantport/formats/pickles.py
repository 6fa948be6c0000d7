"""Keeps loading the pickles of a `Quantizer` or an observer that quantport 0.1.0 wrote.

They name modules under `quantport.quantization`, and those live in `quantport.pytorch`.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = "quantport.quantization"
_MODULES = ("dynamic", "observers", "overrides", "quantizer", "ranges", "schemes", "sites")
_RENAMED = {"Grid": "CodeFormat"}


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # `inspect` asks every module for its file, and must not load torch
        raise AttributeError(name)
    home = import_module(f"quantport.pytorch.quantization.{module}")
    return getattr(home, _RENAMED.get(name, name))


def alias_old_modules() -> None:
    sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    for module in _MODULES:
        alias = sys.modules[f"{_PACKAGE}.{module}"] = ModuleType(f"{_PACKAGE}.{module}")
        vars(alias)["__getattr__"] = partial(_find, module)
