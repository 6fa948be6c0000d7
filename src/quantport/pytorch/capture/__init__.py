"""Captures a quantized model as one functional quantize/dequantize graph."""

from quantport.pytorch.capture.archive import load
from quantport.pytorch.capture.program import Program, Source, capture, is_quantized
from quantport.pytorch.nodes import arguments, layer_name

__all__ = ["Program", "Source", "arguments", "capture", "is_quantized", "layer_name", "load"]
