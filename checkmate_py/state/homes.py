"""The place in host memory where one tensor waits, and the copies to and from it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir import Layout
from ..ir.sizes import layout_of
from ..offload.copies import Copy, Stored
from ..offload.pool import Lease, Pool
from .pinning import pinned_in_place

LEAST_BYTES = 4096  # a smaller tensor is not worth a copy
_MOST_EDITS = 4


@contextmanager
def unseen() -> Iterator[None]:
    """A copy is no part of the step, nor of autograd's graph."""
    with _torch.modes_off(), _torch.function_modes_off(), torch.no_grad():
        yield


def may_move(tensor: Any) -> bool:
    """Whether its values are just the bytes of one stretch of memory, which is large enough."""
    is_plain = isinstance(tensor, Tensor) and _torch.is_ordinary(tensor)
    return is_plain and tensor.nbytes >= LEAST_BYTES and layout_of(tensor).is_dense()


def flat_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def laid_out(flat: Tensor, layout: Layout) -> Tensor:
    return flat.view(layout.dtype).as_strided(layout.shape, layout.stride, layout.offset)


def norm_of(gradient: Tensor) -> Tensor:
    """By the kernel that clipping takes."""
    with unseen():
        return _torch.aten._foreach_norm.Scalar([gradient], 2.0)[0]


class Homes:
    """Those in one pool. Stores that are under way hold at most `window_bytes` of the device."""

    def __init__(self, pool: Pool, window_bytes: int) -> None:
        self.pool, self.window_bytes = pool, window_bytes
        self.leaving: deque[Home] = deque()

    def keep(self, tensor: Tensor, may_take: bool = False) -> "Home":
        """Start to store it. With `may_take`, host memory that it has already becomes its home."""
        pool, layout = self.pool, layout_of(tensor)._replace(offset=0, device=self.pool.device)
        with unseen():
            flat = flat_of(tensor)
            taken = pinned_in_place(flat, pool) if may_take else None
            home = Home(self, taken or pool.lease(len(flat)), layout)
            if flat.is_cuda:
                home.store(flat)
            elif taken is None:
                home.fill(flat)
        return home

    @property
    def leaving_bytes(self) -> int:
        return sum(each.nbytes for each in self.leaving)

    def settle(self, most_bytes: int = 0) -> None:
        """Have compute wait for the oldest stores, until the rest hold no more than this."""
        over_bytes = self.leaving_bytes - most_bytes
        while over_bytes > 0 and self.leaving:
            over_bytes -= self.leaving[0].nbytes
            self.leaving[0].finish()


class Home:
    """Where the bytes of one tensor wait, whichever views of it there are.

    Attributes:
        edits: Those that have been put off. They are made on each copy that is fetched.
        norm: The tensor's, if that was taken before it left.
    """

    def __init__(self, homes: Homes, lease: Lease, layout: Layout) -> None:
        self.homes, self.layout, self.nbytes = homes, layout, int(layout.nbytes)
        self._stored = Stored(lease, self.nbytes, layout, (False, False))
        self._going: Copy | None = None
        self._coming: Callable[[], Tensor] | None = None
        self.edits: list[Callable[[Tensor], Any]] = []
        self.norm: Tensor | None = None
        self._writes = 0
        self._shown: tuple[Tensor, int] | None = None  # what `on_the_cpu` gave, and its version

    @property
    def writes(self) -> int:
        """How often its values have changed."""
        self._take_in_edits()
        return self._writes

    def _take_in_edits(self) -> None:
        """Those of the tensor that was shown, as by `state_dict()[name].copy_(...)`."""
        if self._shown is None:
            return
        flat, version = self._shown
        if _torch.version(flat) != version:
            self._shown, self._coming, self.norm = (flat, _torch.version(flat)), None, None
            self._writes += 1
            with unseen():
                self.fill(flat)
        if _torch.use_count(flat.untyped_storage()) == 1:
            self._shown = None

    def _before_write(self) -> None:
        """What has been shown, and is still held, stays as it is: it may be meant as a copy."""
        self._take_in_edits()
        if self._shown is not None and "lease" in vars(self._shown[0].untyped_storage()):
            lease = self.homes.pool.lease(self.nbytes)
            self._stored = Stored(lease, self.nbytes, self.layout, (False, False))
        self._shown = None
        self._writes += 1

    def store(self, flat: Tensor) -> None:
        """Start to replace its bytes. Nothing may write `flat` until that has finished."""
        self.finish()
        self._before_write()
        with unseen():
            going = Copy(flat, self._stored, True)
        self._going, self._coming, self.edits, self.norm = going, None, [], None
        self.homes.leaving.append(self)

    def finish(self) -> None:
        if self._going is not None and self._going.flat is not None:
            with unseen():
                self._going.finish()
        self._going = None
        if self in self.homes.leaving:
            self.homes.leaving.remove(self)

    def put_off(self, edit: Callable[[Tensor], Any]) -> None:
        if len(self.edits) >= _MOST_EDITS:
            self._make_edits()
        self._take_in_edits()
        self.edits, self.norm = [*self.edits, edit], None
        self._writes += 1
        if self._shown is not None:  # an edit of that could not be put in order with this one
            self._make_edits()

    def _make_edits(self) -> None:
        self.store(self.take())
        self.finish()

    def prefetch(self) -> None:
        """Start the copy that `take` will need."""
        self._take_in_edits()
        if self._coming is None:
            with unseen(), torch.inference_mode(False):
                flat = torch.empty(self.nbytes, dtype=torch.uint8, device=self.layout.device)
            self._coming = self.fetch_into(flat)

    def cancel(self) -> None:
        self._coming = None

    def fetch_into(self, flat: Tensor) -> Callable[[], Tensor]:
        """Start to copy its bytes there. Call the result before they are read or freed."""
        self.finish()
        self._take_in_edits()
        with unseen():
            return partial(self._arrive, Copy(flat, self._stored, False))

    def _arrive(self, coming: Copy) -> Tensor:
        with unseen():
            flat = coming.finish()
            for edit in self.edits:
                edit(laid_out(flat, self.layout))
        return flat

    def take(self) -> Tensor:
        """Its bytes on the device, in a tensor of the caller's own."""
        self.prefetch()
        coming, self._coming = self._coming, None
        assert coming is not None
        return coming()

    def _pieces(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For the host's own use, so it waits for all copies."""
        lease = self._stored.lease
        if self.layout.device.type == "cuda":
            lease.pool.stream.synchronize()
        return list(lease.pool.pieces(lease, flat))

    def fill(self, flat: Tensor) -> None:
        """From a tensor on the host."""
        for part, place in self._pieces(flat):
            if place.data_ptr() != part.data_ptr():
                place.copy_(part)

    def on_the_cpu(self) -> Tensor:
        """Its bytes as a plain tensor, which shares this memory if that is in one piece. Until the
        next store, an edit of that tensor is an edit of these bytes."""
        if self.edits:
            self._make_edits()
        self.finish()
        self._take_in_edits()
        if self._shown is None:
            with unseen(), torch.inference_mode(False):
                self._shown = (flat := self._gathered()), _torch.version(flat)
        return self._shown[0]

    def _gathered(self) -> Tensor:
        lease = self._stored.lease
        shapeless = torch.empty(self.nbytes, dtype=torch.uint8, device="meta")
        places = [place for _, place in self._pieces(shapeless)]
        if (whole := lease.pool.in_one_piece(places)) is None:
            return torch.cat(places)
        start = whole.storage_offset()
        storage = whole.untyped_storage()[start : start + self.nbytes]
        vars(storage)["lease"] = lease
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
