"""Start a copy to or from host memory, and wait for it later. Only streams wait, never the host.

On a card the copy runs on the pool's stream, after all that the current stream has been given. The
device's side of it is allocated on the current stream, and is held until that stream has waited
for the copy. So its block is free at a known point, which `record_stream` would not give.

A CPU has nothing to copy beside it. There the bytes move at the wait, which is the latest that a
card could move them, so whatever would be a race on a card gives wrong values every time.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..ir import Layout
from ..ir.sizes import layout_of
from .pool import Lease, Pool

_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)
_shared: dict[torch.device, Pool] = {}


class Stored(NamedTuple):
    """A tensor in host memory. `signs` are its lazy conjugation and negation."""

    lease: Lease
    nbytes: int
    layout: Layout
    signs: tuple[bool, bool]


class Copy:
    """A copy to or from the host that is under way. `flat` has the device's bytes until the
    wait."""

    __slots__ = ("_event", "_is_store", "_stream", "flat", "stored")

    def __init__(self, flat: Tensor, stored: Stored, is_store: bool) -> None:
        self._event: torch.cuda.Event | None = None
        self.flat: Tensor | None = flat
        self.stored, self._is_store = stored, is_store
        if flat.is_cuda:
            side, self._stream = stored.lease.pool.stream, torch.cuda.current_stream(flat.device)
            side.wait_stream(self._stream)
            try:
                # Leaving a stream of another card would start a context on the current one.
                with torch.cuda.device(flat.device), torch.cuda.stream(side):
                    self._move(flat)
            finally:
                self._event = side.record_event()

    def _move(self, flat: Tensor) -> None:
        lease = self.stored.lease
        for part, place in lease.pool.pieces(lease, flat):
            target, source = (place, part) if self._is_store else (part, place)
            target.copy_(source, non_blocking=True)

    def finish(self) -> Tensor:
        """The device's bytes, which may now be read, written or freed."""
        flat = self.flat
        assert flat is not None
        if self._event is None:
            self._move(flat)
        else:
            for stream in {self._stream, torch.cuda.current_stream(flat.device)}:
                stream.wait_event(self._event)
        self._event = self.flat = None
        return flat

    def __del__(self) -> None:
        """The step was cut short, and the block must not be used again before the copy ends."""
        if self._event is not None:
            self._stream.wait_event(self._event)


def store(tensor: Tensor) -> Copy:
    """Start to copy the whole storage of `tensor`, which nothing may write until the wait."""
    flat = bytes_of(tensor.untyped_storage())
    return store_bytes(flat, _pool.get() or shared_pool(tensor.device), like=tensor)


def store_bytes(flat: Tensor, pool: Pool, like: Tensor | None = None) -> Copy:
    """A fetch gives back these bytes, or else a tensor on them that is laid out `like` another."""
    like = flat if like is None else like
    signs = like.is_conj(), like.is_neg()
    return Copy(flat, Stored(pool.lease(len(flat)), len(flat), layout_of(like), signs), True)


def fetch(stored: Stored) -> Copy:
    flat = torch.empty(stored.nbytes, dtype=torch.uint8, device=stored.layout.device)
    return Copy(flat, stored, False)


def wait_for_store(copy: Copy) -> Stored:
    copy.finish()
    return copy.stored


def wait_for_fetch(copy: Copy) -> Tensor:
    shape, stride, offset, dtype, device = copy.stored.layout
    storage = copy.finish().untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride)
    if any(copy.stored.signs):
        _torch.set_lazy_signs(tensor, *copy.stored.signs)
    return tensor


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def shared_pool(device: torch.device) -> Pool:
    """For copies that belong to no plan. A card's is kept, since pinning is slow."""
    if device.type != "cuda":
        return Pool(device)
    return _shared.get(device) or _shared.setdefault(device, Pool(device))


@contextlib.contextmanager
def storing_in(pool: Pool | None) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)
