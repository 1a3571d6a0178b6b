"""Pin a weight's own host memory, so that the host never holds two copies of a model."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from ..offload.pool import Lease, Pool, pin, unpin

_LEAST_PAGES = 256


class PinnedInPlace(Pool):
    """A pool that is one tensor. Only its whole pages are pinned, since it may share the first and
    the last with another tensor. Its two ends lie in the `main` pool, whose stream it uses."""

    def __init__(self, flat: Tensor, main: Pool) -> None:
        super().__init__(main.device, len(flat))
        start = -flat.data_ptr() % mmap.PAGESIZE
        stop = len(flat) - (len(flat) - start) % mmap.PAGESIZE
        self._flat, self._bounds, self.stream = flat, (0, start, stop, len(flat)), main.stream
        self._ends = main.lease(start), main.lease(len(flat) - stop)
        main.stream.synchronize()  # another tensor may still be on its way to those places
        for part, place in self.pieces(self._ends[0], flat):
            if place.data_ptr() != part.data_ptr():
                place.copy_(part)
        pages = flat[start:stop]
        pin(pages, self.stream)
        _advise(pages, "MADV_DONTFORK")
        weakref.finalize(self, _give_back, pages, self.stream, os.getpid()).atexit = False

    def pieces(self, lease: Lease, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        (first, last), (_, start, stop, _) = self._ends, self._bounds
        yield from first.pool.pieces(first, flat[:start])
        yield flat[start:stop], self._flat[start:stop]
        yield from last.pool.pieces(last, flat[stop:])

    def in_one_piece(self, places: list[Tensor]) -> Tensor:
        for part, place in self.pieces(self._ends[0], self._flat):
            if place.data_ptr() != part.data_ptr():
                part.copy_(place)
        return self._flat


def pinned_in_place(flat: Tensor, pool: Pool) -> Lease | None:
    """None unless it is a large tensor in torch's own host memory, and the pool is a GPU's."""
    is_large = len(flat) >= _LEAST_PAGES * mmap.PAGESIZE
    if not (is_large and flat.is_cpu and pool.device.type == "cuda"):
        return None
    if not flat.untyped_storage().resizable() or flat.is_pinned():
        return None
    return Lease(PinnedInPlace(flat, pool), [])


def _advise(pages: Tensor, advice: str) -> None:
    """Starting a data loader's worker would copy pinned pages that it inherits."""
    if hasattr(mmap, "MADV_DONTFORK"):
        where = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(len(pages))
        ctypes.CDLL(None).madvise(*where, getattr(mmap, advice))


def _give_back(pages: Tensor, stream: torch.cuda.Stream, process: int) -> None:
    if os.getpid() == process:
        stream.synchronize()
        unpin([pages])
        _advise(pages, "MADV_DOFORK")
