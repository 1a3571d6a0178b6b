"""Time work on the host or on a card, and from that find the card's own rates."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from . import estimate, rates
from .rates import Rates

_BATCH = 8  # timings that are queued before the host waits, so that it runs ahead as in a step
_LAUNCHES = 100
_SIDES = {torch.float16: 4096, torch.bfloat16: 4096, torch.float32: 4096, torch.float64: 2048}
_TRIAL_BYTES = 2**27  # two of the largest of those matrices
_CACHES = 4  # a copy's two ends are together this many times the size of the L2 cache

_tried: set[tuple[torch.device, str]] = set()  # each card, with what float32 was run in


def host_ns(run: Callable[[], Any]) -> int:
    start = time.perf_counter_ns()
    run()
    return time.perf_counter_ns() - start


def cold_ns(run: Callable[[], Any], device: torch.device) -> int:
    """The card's time for one run. Earlier runs would have left its operands in the L2 cache, where
    a step seldom finds them, so the cache is written over before each."""
    try:
        return _median_ns(run, partial(_clear_cache, device))
    except torch.OutOfMemoryError:  # a step that fits may leave no room for that
        return _median_ns(run)


def measure_rates(device: torch.device, most_bytes: int | None = None) -> None:
    """Time a launch, a copy and a product in each dtype, once for each card.

    It waits for the card, so it is for before a step. The published rates stay if the trials need
    more than `most_bytes` or than is free. No switch of torch's is set, since other threads share
    them: float32 is timed as it now runs.
    """
    key = device, estimate.precision_of(torch.float32, "mm")
    nbytes = max(_TRIAL_BYTES, _CACHES * _cache_bytes(device))
    if key in _tried or (most_bytes is not None and nbytes > most_bytes):
        return
    with _torch.undisturbed(), _torch.autocast_off(), torch.no_grad(), torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return
        try:
            found = _trials(device, nbytes)
        except torch.OutOfMemoryError:
            return
        finally:
            torch.cuda.empty_cache()  # or the step's tensors would come to lie in that segment
    _tried.add(key)
    if found is not None:
        rates.measured[device] = found


def _trials(device: torch.device, nbytes: int) -> Rates | None:
    """None if the clock does not tell a large copy from a bare launch, as where no kernel runs."""
    memory = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    source, target = memory.chunk(2)
    copy = partial(target.copy_, source)
    # The host queues the launch while the card copies, so none of the host's time is in this.
    shortest_ns = _median_ns(memory[:1].zero_, copy)
    if (copy_ns := _median_ns(copy)) < 2 * shortest_ns:
        return None
    timed = {
        estimate.precision_of(dtype, "mm"): _flops_per_ns(memory.view(dtype), side)
        for dtype, side in _SIDES.items()
    }
    published = rates.of(device, "estimate")
    # Float32's other form is taken to be as far from its published rate as the one that was timed.
    form = "tf32" if "tf32" in timed else "float32"
    share = timed[form] / published.flops_per_ns[form]
    flops = {name: max(round(share * each), 1) for name, each in published.flops_per_ns.items()}
    return replace(
        published,
        card=torch.cuda.get_device_name(device),
        flops_per_ns=flops | timed,
        bytes_per_ns=max(nbytes // copy_ns, 1),
        shortest_ns=shortest_ns,
        launch_ns=_launch_ns(memory[:1]),
        is_measured=True,
    )


def _flops_per_ns(memory: Tensor, side: int) -> int:
    factor, product = memory[: 2 * side * side].view(2, side, side)
    factor.fill_(1 / 3)
    return max(2 * side**3 // _median_ns(partial(torch.mm, factor, factor, out=product)), 1)


def _launch_ns(tensor: Tensor) -> int:
    """The host's time for a view and a call, made as a plan makes them."""
    add, view = torch.ops.aten.add.Tensor, torch.ops.aten.view.default
    timings = []
    for _ in range(_LAUNCHES):
        start = time.perf_counter_ns()
        add(view(tensor, [1]), tensor)
        timings.append(time.perf_counter_ns() - start)
    return statistics.median_low(timings)


def _median_ns(run: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> int:
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_BATCH)]
    for start, end in pairs:
        before()
        start.record()
        run()
        end.record()
    end.synchronize()
    return max(round(statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e6), 1)


def _clear_cache(device: torch.device) -> None:
    """The tensor is freed at once, so it is never held beside a kernel's results."""
    torch.zeros(_cache_bytes(device), dtype=torch.uint8, device=device)


def _cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size
