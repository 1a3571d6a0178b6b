"""The model behind the stored files. It is made of torch's classes, so pickles name no test."""

import torch
from torch import nn

BUDGET = "70%"
OPTIONS = {"solver": "anneal", "costs": "estimate", "time_limit": 2}


def network():
    torch.manual_seed(0)
    layers = (
        layer
        for _ in range(6)
        for layer in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2))
    )
    return nn.Sequential(*layers)


def batch():
    return torch.randn(1024, 16, generator=torch.Generator().manual_seed(0))
