"""The price of moving a buffer between a device and host memory."""

from typing import NamedTuple

import torch

# Round figures: PCIe 4.0 with 16 lanes, and one core's memcpy.
_BYTES_PER_MS = {"cuda": 25_000_000, "cpu": 5_000_000}
_START_NS = {"cuda": 20_000, "cpu": 2000}


class Link(NamedTuple):
    """How fast copies go each way, and how much the host may hold."""

    bytes_per_ms: int
    capacity_bytes: int
    is_measured: bool = False

    @classmethod
    def estimated(cls, device: torch.device, capacity_bytes: int) -> "Link":
        return cls(_BYTES_PER_MS[device.type], capacity_bytes)

    def copy_ns(self, nbytes: int, device: torch.device) -> int:
        return _START_NS[device.type] + nbytes * 10**6 // max(self.bytes_per_ms, 1)
