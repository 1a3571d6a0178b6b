"""How much memory a device can still give this process."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

from .. import _torch
from . import allocator

# For each version of cgroups: its folder, the limit, the use, and the page cache that is part of
# the use but would be given back.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Available(NamedTuple):
    """The memory that a device can still give. `whole_bytes` can be had in pieces of any size, and
    `holes` lie between tensors that exist."""

    whole_bytes: int
    holes: tuple[int, ...] = ()

    @property
    def total_bytes(self) -> int:
        return self.whole_bytes + sum(self.holes)


def on(device: torch.device) -> Available:
    if device.type == "cuda":
        return _on_card(device)
    import psutil  # only here, so that a machine with a card need not have it

    return Available(min(psutil.virtual_memory().available, *left_in_cgroups(), 2**62))


def most_reserved_bytes(card: torch.device) -> int:
    """All that torch's allocator could hold there."""
    free, total = torch.cuda.mem_get_info(card)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(card))
    return min(free + torch.cuda.memory_reserved(card), allowed)


def _on_card(device: torch.device) -> Available:
    torch.cuda.empty_cache()
    whole, holes = most_reserved_bytes(device) - torch.cuda.memory_reserved(device), []
    stream, expandable = (
        torch.cuda.current_stream(device).cuda_stream,
        allocator.current().expandable,
    )
    for segment in _torch.allocator_segments():
        if segment["device"] != device.index or any(segment["segment_pool_id"]):
            continue  # a CUDA graph's pool is not ours to use
        unused = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
        if expandable:
            page = allocator.current().large_segment_bytes
            whole += sum(max(size // page - 1, 0) * page for size in unused)
        elif segment["segment_type"] == "large" and segment["stream"] == stream:
            holes += unused
    return Available(max(whole, 0), tuple(holes))


def left_in_cgroups(root: Path = Path("/")) -> list[int]:
    """What the memory limit of this process's cgroup, and of each one above it, still leaves."""
    left = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for version in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, used, cache = _CGROUP_FILES[version]
            inner = PurePosixPath(group.lstrip("/"))
            for each in inner, *inner.parents:
                folder = root / "sys/fs/cgroup" / mount / each
                if (most := _text(folder / limit)).isdigit():
                    counts = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
                    held = int(_text(folder / used) or 0) - int(counts.get(cache, 0))
                    left.append(max(int(most) - held, 0))
    return left


def _text(path: Path) -> str:
    """Empty for a file that a sandbox leaves out or closes, as gVisor does `memory.stat`."""
    return path.read_text().strip() if os.access(path, os.R_OK) else ""
