"""The allocator's own account of what a piece of work holds."""

import os
import sys
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from .. import _torch

_CUDA_BLOCK = 512
_CUDA_SMALL = 2**20


class Usage(NamedTuple):
    """Bytes above what was held at the start: at the highest, and at the end."""

    result: Any
    peak: int
    kept: int


def watch(work: Callable[[], Any], device: torch.device) -> Usage:
    """Run `work` and read the allocator of `device`. On CUDA this resets the peak statistics."""
    if device.type != "cuda":
        result, events = _torch.cpu_allocations(work)
        return Usage(result, max(accumulate(events, initial=0)), sum(events))
    torch.cuda.reset_peak_memory_stats(device)
    start = torch.cuda.memory_allocated(device)
    result = work()
    peak, end = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
    return Usage(result, peak - start, end - start)


def block_bytes(nbytes: int, device: torch.device) -> int:
    """The most that the allocator may count for a request of `nbytes`.

    CUDA's rounds up to 512 bytes. For a request above 1 MiB it hands out a cached block whole
    unless more than 1 MiB would be left over, and which block that is depends on its history.
    With expandable segments it always splits the block.
    """
    if device.type != "cuda":
        return nbytes
    rounded = -(-nbytes // _CUDA_BLOCK) * _CUDA_BLOCK
    return rounded + (_CUDA_SMALL if rounded > _CUDA_SMALL and not expandable_segments() else 0)


@cache
def expandable_segments() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    return "expandable_segments:True" in settings.replace(" ", "") and sys.platform == "linux"


def cuda_scratch_bound(work: Callable[[], Any], device: torch.device) -> Usage:
    """Like `watch`, with a peak above `kept` that holds whichever blocks the allocator picks."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)
    result = work()
    after = torch.cuda.memory_stats(device)

    def transient(statistic: str) -> int:
        return after[f"{statistic}.peak"] - after[f"{statistic}.current"]

    kept = after["requested_bytes.all.current"] - before["requested_bytes.all.current"]
    scratch = transient("requested_bytes.all")
    if scratch:
        large, small = (
            after[f"allocation.{pool}_pool.freed"] - before[f"allocation.{pool}_pool.freed"]
            for pool in ("large", "small")
        )
        scratch += (large + small) * _CUDA_BLOCK + large * _CUDA_SMALL
    return Usage(result, kept + scratch, kept)
