"""The same matrix product as in `limit`, with the library that PyTorch uses for it."""

import torch

from benchmarks.workloads import PRODUCT_SIZE


def make():
    a, b = torch.randn(2, PRODUCT_SIZE, PRODUCT_SIZE)
    return lambda: float((a @ b)[0, 0])
