"""The rules by which torch's CUDA allocator turns a request into a block, under its settings."""

import re
from dataclasses import dataclass
from functools import lru_cache

import torch

from .. import _torch
from ..errors import UnsupportedError

MIB = 2**20
SMALLEST_BLOCK = 512
LARGEST_SMALL = MIB  # larger requests have a pool of their own
_DEFAULT_MIB = 20  # of both `large_segment_size_mb` and `max_non_split_rounding_mb`

# Of two equal cached blocks, torch 2.14 takes the one in the older segment (pytorch#183591).
# Torch 2.11 takes the one at the lower address, which is the driver's choice.
PREFERS_OLDER = torch.__version__ >= "2.14"


@dataclass(frozen=True)
class Allocator:
    """The settings that bear on sizes. The defaults are torch's.

    Attributes:
        divisions: `roundup_power2_divisions`, for each power of two from 1 MiB up.
        max_split_bytes: Blocks from this size up are never split.
        oversize_slack_bytes: How much larger than its request such a block may be.
        large_segment_bytes: What is reserved at once for requests of a few MiB.
    """

    expandable: bool = False
    divisions: tuple[int, ...] = (0,)
    max_split_bytes: int = 2**63
    oversize_slack_bytes: int = _DEFAULT_MIB * MIB
    large_segment_bytes: int = _DEFAULT_MIB * MIB

    def rounded(self, nbytes: int) -> int:
        """The least that a request is given."""
        interval = min(max(nbytes.bit_length() - MIB.bit_length(), 0), len(self.divisions) - 1)
        divisions, step = self.divisions[interval], SMALLEST_BLOCK
        if divisions > 1 and nbytes > SMALLEST_BLOCK * divisions:
            step = (1 << nbytes.bit_length() - 1) // divisions
        return -(-nbytes // step) * step

    def slack(self, rounded: int) -> int:
        """How much more it may be given, because a cached block is handed out whole if what would
        be left of it is too small to keep. Which block that is depends on all earlier requests."""
        if rounded <= LARGEST_SMALL:
            return SMALLEST_BLOCK if max(self.divisions) > 1 and rounded else 0
        if self.expandable:
            return 0
        if rounded >= self.max_split_bytes:
            return self.oversize_slack_bytes
        return LARGEST_SMALL

    def most(self, nbytes: int) -> int:
        """The most that `memory_allocated` may count for a request."""
        rounded = self.rounded(nbytes)
        return rounded + self.slack(rounded)

    def request_behind(self, most: int) -> int:
        """The rounded request for which `most` gives this."""
        slacks = SMALLEST_BLOCK, LARGEST_SMALL, self.oversize_slack_bytes
        return next(
            (most - each for each in slacks if self.slack(max(most - each, 0)) == each), most
        )

    def most_in_all(self, nbytes: int, small_blocks: int, large_blocks: int) -> int:
        """The most that it may add to requests that come to `nbytes`, whatever each one's size."""
        coarsest = min((each for each in self.divisions if each > 1), default=0)
        rounding = nbytes // coarsest if coarsest else 0
        rounding += (small_blocks + large_blocks) * SMALLEST_BLOCK * (2 if coarsest else 1)
        if self.expandable:
            return rounding
        oversize = min((nbytes + rounding) // self.max_split_bytes, large_blocks)
        return rounding + large_blocks * LARGEST_SMALL + oversize * self.oversize_slack_bytes


def current() -> Allocator:
    """The settings in force. Torch 2.11 shows a change only after `refresh`."""
    return _read(_torch.allocator_settings_text()) if torch.cuda.is_initialized() else Allocator()


def refresh() -> None:
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        raise UnsupportedError(
            f"cannot plan under the CUDA allocator {backend!r}, which does not report what each"
            " kernel takes. Use torch's own: drop `backend:` from PYTORCH_ALLOC_CONF, and set"
            " expandable_segments:True if fragments were the reason."
        )
    _read.cache_clear()


@lru_cache(maxsize=1)
def _read(version: str) -> Allocator:
    if torch.cuda.get_allocator_backend() != "native":  # only a step on the GPU is refused
        return Allocator()
    settings = _torch.allocator_settings()

    def named_bytes(name: str, default: int) -> int:
        """Torch reports these two only as a part of the text that it was given."""
        found = re.search(rf"{name}\s*:\s*(\d+)", settings["PYTORCH_CUDA_ALLOC_CONF"])
        return int(found[1]) * MIB if found else default

    segment = named_bytes("large_segment_size_mb", _DEFAULT_MIB * MIB)
    return Allocator(
        settings["expandable_segments"],
        tuple(settings["roundup_power2_divisions"].values()),
        settings["max_split_size"] % 2**64,  # no limit is given as -1
        max(named_bytes("max_non_split_rounding_mb", segment), _DEFAULT_MIB * MIB),
        segment,
    )
