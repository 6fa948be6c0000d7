"""Real arithmetic to integer IR, in NumPy alone, for every source of models.

An operator is a function of a `LayerBuilder`, which has the shape of the result, and of a `Value`
for each tensor. It returns a `Value`. Images are channels-first, as in PyTorch and ONNX.
"""
