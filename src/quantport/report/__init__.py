"""What a build costs, and whether it computes what PyTorch does."""

from quantport.report.checks import verify
from quantport.report.summary import Report, summarize
from quantport.report.verification import Agreement, Departure, Verification

__all__ = ["Agreement", "Departure", "Report", "Verification", "summarize", "verify"]
