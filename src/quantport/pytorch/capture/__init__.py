"""Captures a quantized model as one functional quantize/dequantize graph."""

from quantport.pytorch.capture.archive import load
from quantport.pytorch.capture.program import Program, Source, capture, is_quantized

__all__ = ["Program", "Source", "capture", "is_quantized", "load"]
