"""The memory that a step holds, storage by storage. Each one reports its own end."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from .. import _torch
from ..costs import allocator

_CPU = torch.device("cpu")


class Block(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage, with the bytes that it is counted for.

    `cell` is what the tape knows of its contents.
    """

    __slots__ = ("cell", "key", "nbytes", "reaper")
    cell: Any
    key: int
    nbytes: int
    reaper: Any


class Ledger:
    """Counts the memory that a step holds: the GPU's once it has seen one, and until then the
    host's.

    Attributes:
        held_bytes: All that is counted now, `lasting_bytes` included.
        lasting_bytes: What the step has taken outside any storage that we can see.
        shifted_bytes: What it would hold besides, had nothing been dropped or made again.
        doubt_bytes: How much more it may hold since the allocators were read: a block that has
            been freed may have been smaller than it was counted.
        freed: If it is a list, each counted block is added to it when its storage goes.
    """

    def __init__(self, on_card: bool) -> None:
        self.on_card, self.held_bytes, self.lasting_bytes = on_card, 0, 0
        self.blocks: dict[int, Block] = {}
        self.freed: list[Block] | None = None
        self.shifted_bytes = self.doubt_bytes = 0
        self._cards: tuple[torch.device, ...] = ()  # those whose allocators it follows
        self._base_bytes = self._unseen_bytes = self._last_bytes = 0

    def follow_allocator(self, cards: Iterable[torch.device]) -> None:
        """Code is about to run unwatched. So from now on count whatever more the GPUs hold."""
        if not self._cards:
            self._cards = tuple(cards)
            self._base_bytes = self._allocated_bytes() - self.held_bytes

    def _allocated_bytes(self) -> int:
        self._last_bytes = sum(map(_torch.allocated_bytes, self._cards))
        return self._last_bytes

    def read_allocator(self) -> None:
        if self._cards:
            self.doubt_bytes = 0
            seen = self.held_bytes - self._unseen_bytes
            self._unseen_bytes = max(self._allocated_bytes() - self._base_bytes - seen, 0)
            self.held_bytes = seen + self._unseen_bytes

    def assume(self, nbytes: int) -> None:
        """Unwatched code is known to have left at most this. That holds until the allocators are
        next read, which costs the host as much as several launches."""
        if self._cards:
            self._unseen_bytes += nbytes
            self.held_bytes += nbytes

    @contextlib.contextmanager
    def beside_the_step(self) -> Iterator[None]:
        """What the GPUs gain or lose meanwhile is not the step's, but for the storages in here."""
        allocated_bytes, held_bytes = self._allocated_bytes(), self.held_bytes
        yield
        self._base_bytes += self._allocated_bytes() - allocated_bytes + held_bytes - self.held_bytes

    def resume(self) -> None:
        """What the GPUs have gained since they were last read was taken outside the limit."""
        last_bytes = self._last_bytes
        self._base_bytes += max(self._allocated_bytes() - last_bytes, 0)
        self.read_allocator()

    def enter(self, storage: UntypedStorage, counts: bool = True) -> Block:
        key = _torch.key_of(storage)
        # Python drops a Ctrl-C that comes in `_forget`, and another storage will get this key. So
        # native code, which is called second, sees to it that the key goes.
        reaper = weakref.ref(storage, partial(self.blocks.pop, key))
        block = Block(storage, self._forget)
        block.key, block.cell, block.reaper = key, None, reaper
        block.nbytes = self.size(storage.nbytes(), storage.device) if counts else 0
        self.blocks[block.key] = block
        self.held_bytes += block.nbytes
        return block

    def block_of(self, storage: UntypedStorage, counts: bool = True) -> Block:
        """It is entered if it is new."""
        return self.blocks.get(_torch.key_of(storage)) or self.enter(storage, counts)

    def size(self, nbytes: int, device: torch.device) -> int:
        if self.on_card:
            return allocator.current().most(nbytes) if device.type == "cuda" else 0
        return nbytes if device == _CPU else 0

    def recount(self, block: Block, nbytes: int) -> None:
        if block.nbytes and self.freed is not None:
            self.freed.append(block)
        self.held_bytes += nbytes - block.nbytes
        block.nbytes = nbytes

    def leave(self, storage: UntypedStorage) -> None:
        """Forget it, so that it can be entered as new."""
        if (block := self.blocks.get(_torch.key_of(storage))) is not None:
            self._forget(block)
            block.reaper = None

    def take(self, nbytes: int) -> None:
        self.held_bytes += nbytes
        self.lasting_bytes += nbytes

    def write_off(self, keeps: set[int]) -> None:
        """Stop counting what is there, but for the blocks with these keys."""
        self.take(-self.lasting_bytes)
        self.held_bytes, self._unseen_bytes, self._cards = (
            self.held_bytes - self._unseen_bytes,
            0,
            (),
        )
        for block in list(self.blocks.values()):
            if block.key not in keeps:
                self.recount(block, 0)

    def close(self) -> None:
        for block in list(self.blocks.values()):
            block.cell = None
        self.blocks.clear()

    def _forget(self, block: Block) -> None:
        block.cell = None
        if self.blocks.get(block.key) is block:
            del self.blocks[block.key]
            self.doubt_bytes += min(block.nbytes, allocator.LARGEST_SMALL)
            self.recount(block, 0)
