"""Captures a quantized model as one functional quantize/dequantize graph."""

from quantport.frontend.archive import load
from quantport.frontend.capture import Program, Source, capture, is_quantized
from quantport.nodes import arguments, layer_name

__all__ = ["Program", "Source", "arguments", "capture", "is_quantized", "layer_name", "load"]
