"""`Offload`: what `offload=` asks for, with the pool and the link that it comes to."""

import os
from functools import cached_property
from typing import Any

import torch

from .. import _torch
from ..budget import parse_budget
from ..costs import rates, timing
from ..costs.link import Link
from ..errors import InputError
from . import copies
from .pool import Pool, host_bytes

# Of the available host memory. A CPU's own tensors need it too.
_SHARES = {"cuda": 0.8, "cpu": 0.4}
_TRIAL_BYTES, _TRIAL_COPIES, _TRIALS = 2**23, 4, 3

_rates: dict[torch.device, tuple[int, int]] = {}  # a trial's size, and its bytes in a millisecond


class Offload:
    """What `offload=` asks for. `size` caps the host's share. A copy or a pickle has its own
    pool."""

    def __init__(self, size: int | None) -> None:
        self.size = size
        self._pool: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Offload, (self.size,)

    def __repr__(self) -> str:
        return f"Offload({self.size})"

    @cached_property
    def _available_bytes(self) -> int:
        """Read before the pool takes its part. The ranks on a machine share it."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        return host_bytes() // (max(int(ranks), 1) if ranks.isdecimal() else 1)

    def capacity_bytes(self, device: torch.device) -> int:
        """Rounded down, so that a cached plan is found again when free memory has barely moved."""
        if self.size is not None:
            return self.size
        share = int(_SHARES[device.type] * self._available_bytes)
        coarse = max(share.bit_length() - 4, 0)
        return share >> coarse << coarse

    def pool(self, device: torch.device) -> Pool:
        if self._pool is None or self._pool.device != device:
            self._pool = Pool(device, self.capacity_bytes(device))
        return self._pool

    def link(self, device: torch.device, trial_bytes: int = 0) -> Link:
        """As measured, on `trial_bytes` of a card. With none, only if that has been done."""
        if trial_bytes or device.type != "cuda":
            self.measure(device, trial_bytes if device.type == "cuda" else _TRIAL_BYTES)
        if device not in _rates:
            return self.estimated_link(device)
        return Link(_rates[device][1], self.capacity_bytes(device), True)

    def estimated_link(self, device: torch.device, costs: rates.Costs = "estimate") -> Link:
        return Link(rates.of(device, costs).link_bytes_per_ms, self.capacity_bytes(device))

    def measure(self, device: torch.device, most_bytes: int = _TRIAL_BYTES) -> None:
        """Time copies there and back. That is done again only by a far larger trial."""
        nbytes = max(min(most_bytes, self.capacity_bytes(device), _TRIAL_BYTES), 1)
        if 4 * _rates.get(device, (0,))[0] <= nbytes:
            with _torch.undisturbed(), torch.no_grad():
                ns = min(_trial(device, nbytes) for _ in range(_TRIALS))
            _rates[device] = nbytes, max(2 * _TRIAL_COPIES * nbytes * 10**6 // max(ns, 1), 1)


def read_offload(value: object) -> Offload | None:
    if value is False or value is None:
        return None
    if value is True:
        return Offload(None)
    refusal = f'offload cannot be {value!r}: give True, False or a size such as "64GiB"'
    try:
        size = parse_budget(value).size
    except InputError:
        raise InputError(refusal) from None
    if size is None:
        raise InputError(refusal)
    return Offload(size)


def _trial(device: torch.device, nbytes: int) -> int:
    if device.type == "cuda":
        flat = torch.empty(nbytes, dtype=torch.uint8, device=device)
    else:  # outside torch's allocator, so that it takes nothing of a step's budget
        flat = torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)
    pool = Pool(device)
    pool.reserve(nbytes)
    stored = copies.wait_for_store(copies.store_bytes(flat, pool))

    def copy() -> None:
        for is_store in (True, False) * _TRIAL_COPIES:
            copies.Copy(flat, stored, is_store).finish()

    if device.type != "cuda":
        return timing.host_ns(copy)
    stream = torch.cuda.current_stream(device)
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record(stream)
    copy()
    ended.record(stream)
    ended.synchronize()
    return int(began.elapsed_time(ended) * 10**6)
