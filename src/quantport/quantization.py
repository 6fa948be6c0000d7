"""Keeps loading the pickles of a `Quantizer` or an observer that quantport 0.1.0 wrote.

They name modules under `quantport.quantization`, and those live in `quantport.pytorch`.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MODULES = ("dynamic", "observers", "overrides", "quantizer", "ranges", "schemes", "sites")
_RENAMED = {"Grid": "CodeFormat"}


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # `inspect` asks every module for its file, and must not load torch
        raise AttributeError(name)
    home = import_module(f"quantport.pytorch.quantization.{module}")
    return getattr(home, _RENAMED.get(name, name))


for _module in _MODULES:
    _alias = sys.modules[f"{__name__}.{_module}"] = ModuleType(f"{__name__}.{_module}")
    vars(_alias)["__getattr__"] = partial(_find, _module)
