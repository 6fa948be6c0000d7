"""Every private name of torch, torchao and ExecuTorch that quantport relies on."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
