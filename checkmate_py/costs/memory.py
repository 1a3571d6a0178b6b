"""The allocator's own account of what a piece of work holds."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from .. import _torch
from . import allocator


class Usage(NamedTuple):
    """What a piece of work held, in bytes above those at its start: at the highest, and at the
    end."""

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


def cuda_peak_bound(work: Callable[[], Any], device: torch.device) -> Usage:
    """Like `cuda_scratch_bound`, for work inside a step, whose peak statistics are the user's.

    Without resetting those, all of its temporaries must be taken to live at once.
    """
    bytes_before, blocks_before = _torch.requested_bytes(device)
    result = work()
    bytes_after, blocks_after = _torch.requested_bytes(device)
    kept = bytes_after["current"] - bytes_before["current"]
    freed = bytes_after["freed"] - bytes_before["freed"]
    scratch = min(freed, bytes_after["peak"] - bytes_after["current"])
    if freed:
        pools = "small_pool", "large_pool"
        small, large = (blocks_after[p]["freed"] - blocks_before[p]["freed"] for p in pools)
        scratch += allocator.current().most_in_all(scratch, small, large)
    return Usage(result, kept + scratch, kept)


def block_bytes(nbytes: int, device: torch.device) -> int:
    """The most that the allocator of `device` may count for a request of `nbytes`."""
    return allocator.current().most(nbytes) if device.type == "cuda" else nbytes


def cuda_scratch_bound(work: Callable[[], Any], device: torch.device) -> Usage:
    """Like `watch`, with a peak above `kept` that holds whichever blocks the allocator picks."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats_as_nested_dict(device)
    result = work()
    after = torch.cuda.memory_stats_as_nested_dict(device)

    def transient(statistic: str, pool: str) -> int:
        return after[statistic][pool]["peak"] - after[statistic][pool]["current"]

    def gained(field: str) -> int:
        return after["requested_bytes"]["all"][field] - before["requested_bytes"]["all"][field]

    kept, scratch = gained("current"), transient("requested_bytes", "all")
    # The results have their own allowance, so only the blocks held beyond them need one here.
    small, large = transient("allocation", "small_pool"), transient("allocation", "large_pool")
    temporaries = min(gained("freed"), kept + scratch)
    if temporaries:
        scratch += allocator.current().most_in_all(temporaries, small, large)
    return Usage(result, kept + scratch, kept)
