"""PyTorch's dtype for one of NumPy's."""

import numpy as np
import torch


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)
