"""What the targets that go through PyTorch's own exporters have in common."""

from quantport.pytorch.exporters.common.build import ExportedBuild
from quantport.pytorch.exporters.common.editor import Editor
from quantport.pytorch.exporters.common.failures import explained, refusal

__all__ = ["Editor", "ExportedBuild", "explained", "refusal"]
