"""BatchNorm in three parts, so that the passes over its input can join their neighbours."""

import torch
from torch import Tensor

from .step import Call


def has_mixed_precision(norm: Call) -> bool:
    """Where the CPU normalizes in two dtypes, torch's fakes give the statistics the wrong one."""
    return norm.device.type == "cpu" and len({ref.layout.dtype for ref in norm.refs}) > 1


def other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, inverse standard deviation and unbiased variance."""
    if x.dtype.itemsize < 4:
        variance, mean = torch.var_mean(x.float(), other_axes(x), correction=0)
    else:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
    count = x.numel() // x.shape[1]
    return mean, (variance + eps).rsqrt(), variance * count / (count - 1)


def move_statistics_(running: list[Tensor], batch: list[Tensor], momentum: float) -> None:
    """Like torch's BatchNorm, it leaves the version counters of the running statistics alone."""
    for old, new in zip(running, batch, strict=True):
        old.data.lerp_(new, momentum)
