"""The `executorch` target: a .pte for the stock runtime, with no delegate."""

from quantport.pytorch.exporters.executorch.target import ExecuTorchBuild as build

__all__ = ["build"]
