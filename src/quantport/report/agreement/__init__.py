"""Whether a target computes what the quantized PyTorch model does: the error of exporting."""

from quantport.report.agreement.checks import Findings, check_target, walked_graph

__all__ = ["Findings", "check_target", "walked_graph"]
