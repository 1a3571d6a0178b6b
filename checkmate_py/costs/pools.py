"""Models of an allocator's memory, for finding how much it must reserve.

A card runs out of reserved memory, which is more than the allocated bytes that a budget counts: a
segment goes back to the driver only when every block in it is free. A model that needs more than
its capacity takes it, and notes the most that it was over in `overflow_bytes`.
"""

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import allocator
from .allocator import LARGEST_SMALL, MIB, SMALLEST_BLOCK, Allocator

_SMALL_SEGMENT = 2 * MIB  # also what larger segments are rounded to
_OWN_SEGMENT_FROM = 10 * MIB
_ADDRESS_SPACE = 2**60


class Unfragmented:
    """Models the host's allocator, which returns a large block to the system once it is freed."""

    def __init__(self, capacity: int) -> None:
        self._left, self.overflow_bytes = capacity, 0

    def allocate(self, nbytes: int) -> int:
        self._left -= nbytes
        self.overflow_bytes = max(self.overflow_bytes, -self._left)
        return nbytes

    def free(self, block: Any) -> None:
        self._left += block

    def release(self) -> None:
        """Nothing is cached."""


@dataclass(eq=False)
class _Block:
    """A stretch of a modelled segment, linked to its neighbours."""

    address: int
    size: int
    is_small: bool
    is_free: bool = True
    before: "_Block | None" = None
    after: "_Block | None" = None


def _order(block: _Block) -> tuple[int, int]:
    return block.size, block.address


class Segments:
    """Models torch's caching allocator: the best fit among cached blocks, or else a new segment.

    `holes` are free blocks in segments that other tensors keep reserved. Of two equal blocks the
    lower is taken, and `places` says where each new segment lies. By default it is above the last.
    """

    def __init__(
        self,
        rules: Allocator,
        capacity: int,
        holes: Sequence[int] = (),
        places: Iterator[int] | None = None,
    ) -> None:
        self._rules, self._capacity = rules, capacity
        self._places = places or itertools.count()
        self.reserved_bytes = self.overflow_bytes = 0
        self._cached: tuple[list[_Block], list[_Block]] = [], []  # large, small
        for size in holes:
            hole = self._new_segment(size, False)
            hole.before = _Block(0, 0, False, is_free=False)
            self._cache(hole)

    def allocate(self, nbytes: int) -> _Block:
        rules = self._rules
        size = rules.rounded(max(nbytes, 1))
        block = self._best_fit(size) or self._reserve(size)
        left = block.size - size
        if block.is_small or rules.expandable:
            splits = left >= SMALLEST_BLOCK
        else:
            splits = left > LARGEST_SMALL and size < rules.max_split_bytes
        if splits:
            rest = _Block(block.address + size, left, block.is_small, True, block, block.after)
            if rest.after:
                rest.after.before = rest
            block.size, block.after = size, rest
            self._cache(rest)
        block.is_free = False
        return block

    def free(self, block: Any) -> None:
        block.is_free = True
        if block.after and block.after.is_free:
            _absorb(block, self._take(block.after))
        if block.before and block.before.is_free:
            block = _absorb(self._take(block.before), block)
        self._cache(block)

    def _best_fit(self, size: int) -> _Block | None:
        cached, rules = self._cached[size <= LARGEST_SMALL], self._rules
        place = bisect.bisect_left(cached, (size, 0), key=_order)
        limit = rules.max_split_bytes
        limit = limit if size < limit else size + rules.oversize_slack_bytes
        return cached.pop(place) if place < len(cached) and cached[place].size < limit else None

    def _reserve(self, size: int) -> _Block:
        is_small = size <= LARGEST_SMALL
        if is_small or size >= _OWN_SEGMENT_FROM:
            size = -(-size // _SMALL_SEGMENT) * _SMALL_SEGMENT
        else:
            size = self._rules.large_segment_bytes
        if self.reserved_bytes + size > self._capacity:
            self.release()
        self._count(size)
        return self._new_segment(size, is_small)

    def release(self) -> None:
        if self._rules.expandable:
            return
        for cached in self._cached:
            self.reserved_bytes -= sum(b.size for b in cached if not (b.before or b.after))
            cached[:] = [each for each in cached if each.before or each.after]

    def _count(self, nbytes: int) -> None:
        self.reserved_bytes += nbytes
        self.overflow_bytes = max(self.overflow_bytes, self.reserved_bytes - self._capacity)

    def _new_segment(self, size: int, is_small: bool) -> _Block:
        return _Block(next(self._places) * _ADDRESS_SPACE, size, is_small)

    def _cache(self, block: _Block) -> None:
        bisect.insort(self._cached[block.is_small], block, key=_order)

    def _take(self, block: _Block) -> _Block:
        cached = self._cached[block.is_small]
        return cached.pop(bisect.bisect_left(cached, _order(block), key=_order))


def orders(seed: int) -> list[Iterator[int]]:
    """The `places` that stand for the ways in which this torch may rank its segments."""
    if allocator.PREFERS_OLDER:
        return [itertools.count()]
    draw = random.Random(seed).getrandbits
    return [itertools.count(0, -1), (draw(64) for _ in itertools.count())]


def _absorb(first: _Block, second: _Block) -> _Block:
    first.size, first.after = first.size + second.size, second.after
    if first.after:
        first.after.before = first
    return first


class Expandable(Segments):
    """Models expandable segments, where only the pages that a live block touches are reserved."""

    def __init__(self, rules: Allocator, capacity: int) -> None:
        super().__init__(rules, capacity)
        self._users: Counter[tuple[bool, int]] = Counter()

    def _best_fit(self, size: int) -> _Block | None:
        cached = self._cached[size <= LARGEST_SMALL]
        return cached.pop(bisect.bisect_left(cached, (size, 0), key=_order)) if cached else None

    def _reserve(self, size: int) -> _Block:
        return _Block(0, _ADDRESS_SPACE, size <= LARGEST_SMALL)

    def allocate(self, nbytes: int) -> _Block:
        block = super().allocate(nbytes)
        self._touch(block, 1)
        return block

    def free(self, block: Any) -> None:
        self._touch(block, -1)
        super().free(block)

    def _touch(self, block: _Block, change: int) -> None:
        """Only its first and last pages can be shared with another block."""
        page = _SMALL_SEGMENT if block.is_small else self._rules.large_segment_bytes
        first, last = block.address // page, (block.address + block.size - 1) // page
        pages = max(last - first - 1, 0)
        for end in {(block.is_small, first), (block.is_small, last)}:
            self._users[end] += change
            pages += self._users[end] == max(change, 0)
        self._count(change * pages * page)


Pool = Unfragmented | Segments
