"""What the targets that go through PyTorch's own exporters have in common."""

from quantport.pytorch.exporters.common.build import ExportedBuild
from quantport.pytorch.exporters.common.editor import Editor
from quantport.pytorch.exporters.common.failures import explained, refusal
from quantport.pytorch.exporters.common.pools import expand_adaptive_max
from quantport.pytorch.exporters.common.weights import Weight, settle_weights, weight_of

__all__ = [
    "Editor",
    "ExportedBuild",
    "Weight",
    "expand_adaptive_max",
    "explained",
    "refusal",
    "settle_weights",
    "weight_of",
]
