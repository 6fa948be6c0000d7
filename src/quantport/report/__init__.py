"""What a build costs, and whether it computes what PyTorch does."""

from quantport.report.summary import Report, summarize

__all__ = ["Report", "summarize"]
