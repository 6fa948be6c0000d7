"""What a build costs, and whether it computes what PyTorch does."""

from quantport.report.budget import check_fit
from quantport.report.comparison import verify
from quantport.report.summary import Report, summarize
from quantport.report.verification import Verification

__all__ = ["Report", "Verification", "check_fit", "summarize", "verify"]
