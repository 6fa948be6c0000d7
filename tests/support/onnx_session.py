"""Runs `MODEL.onnx ...` in default sessions, on each array of `inputs.npz`. Imports no PyTorch."""

import sys

import numpy as np
import onnxruntime

inputs = np.load("inputs.npz")
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    np.savez(f"{path}.npz", *(session.run(None, {name: x})[0] for x in inputs.values()))
