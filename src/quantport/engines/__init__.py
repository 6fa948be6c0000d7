"""Compilers and emulators that run generated C. They know nothing of the IR or of PyTorch."""

# ruff: noqa: F401 (every import is an export)

from quantport.engines.core import Core
from quantport.engines.core_engine import CoreEngine, Measurement, start_core
from quantport.engines.engine import CModule, Engine
from quantport.engines.host import HostEngine
