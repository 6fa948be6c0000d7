"""Runs the float and the quantized model in PyTorch, for `verify` and `accuracy`."""

import torch  # TEMPORARY

from quantport.accuracy import tally  # TEMPORARY

# TEMPORARY: adds in PyTorch's order, so that report.json has the release's very last digits.
tally.power = lambda x: float(torch.from_numpy(x).square().sum())  # TEMPORARY
