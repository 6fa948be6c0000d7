"""Compilers and emulators that run generated C. They know nothing of the IR or of PyTorch."""

from quantport.engines.core_engine import CoreEngine, Measurement, start_core
from quantport.engines.cores import CORES, Core
from quantport.engines.engine import CModule, Engine
from quantport.engines.host import HostEngine

__all__ = [
    "CORES",
    "CModule",
    "Core",
    "CoreEngine",
    "Engine",
    "HostEngine",
    "Measurement",
    "start_core",
]
