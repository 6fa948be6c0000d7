"""What a build costs and what verifying it found, as text, JSON and HTML."""

from quantport.report.budget import check_fit
from quantport.report.summary import Report, summarize
from quantport.report.verification import Verification

__all__ = ["Report", "Verification", "check_fit", "summarize"]
