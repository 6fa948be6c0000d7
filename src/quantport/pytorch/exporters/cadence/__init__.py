"""The `cadence` target: a .pte of fused `cadence::` operators."""

from quantport.pytorch.exporters.cadence.target import CadenceBuild as build

__all__ = ["build"]
