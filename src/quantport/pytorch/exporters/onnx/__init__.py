"""The `onnx` target: a QDQ model, run by ONNX Runtime."""

from quantport.pytorch.exporters.onnx.target import OnnxBuild as build

__all__ = ["build"]
