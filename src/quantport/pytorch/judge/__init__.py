"""Runs the float and the quantized model in PyTorch, for `verify` and `accuracy`."""
