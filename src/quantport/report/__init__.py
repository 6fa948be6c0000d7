"""What a build costs and what verifying it found, as text, JSON and HTML."""

from quantport.report.summary import Report
from quantport.report.verification import Verification

__all__ = ["Report", "Verification"]  # the types that an artifact returns
