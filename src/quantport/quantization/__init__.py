"""From a float model to a PT2E graph with quantize/dequantize pairs."""

from quantport.quantization.post_training import quantize
from quantport.quantization.quantizer import Quantizer

__all__ = ["Quantizer", "quantize"]
