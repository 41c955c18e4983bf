"""The same matrix product as in `limit`, with the library that PyTorch uses for it."""

import torch

SIZE = 2048


def make():
    a, b = torch.randn(2, SIZE, SIZE)
    return lambda: float((a @ b)[0, 0])
