"""Does the target agree? Each source brings a `Judge` of what its model should compute."""

from quantport.verify.comparison import Findings, Judge, verify

__all__ = ["Findings", "Judge", "verify"]
