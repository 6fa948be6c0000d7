"""The targets that start from the PyTorch graph: ONNX, ExecuTorch and Cadence."""
