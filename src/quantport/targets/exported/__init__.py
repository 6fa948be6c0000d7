"""What the targets that go through PyTorch's own exporters have in common."""

from quantport.targets.exported.build import ExportedBuild
from quantport.targets.exported.editor import Editor
from quantport.targets.exported.failures import explained, refusal
from quantport.targets.exported.pools import expand_adaptive_max
from quantport.targets.exported.weights import Weight, settle_weights, weight_of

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
