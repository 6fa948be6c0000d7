"""The `cadence` target: a .pte of fused `cadence::` operators."""

from quantport.targets.cadence.target import CadenceBuild as build

__all__ = ["build"]
