"""Sparse tensors as arguments of a call that may be rerun.

Their indices and values can be written through tensors whose versions say nothing of one another,
such as the one that the values were given in. So a rerun trusts no version, and checks the bits.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _torch
from ..offload.copies import bytes_of
from ..tracing.writes import Original

_LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc
_CHECKSUM_BYTES_PER_ROOT = 16  # it sums a storage as a square table, by rows and by columns


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in _LAYOUTS and _torch.is_plain_tensor(tensor) and not tensor.is_meta


def parts_of(tensor: Tensor) -> set[int]:
    with _torch.modes_off():
        return set(map(_torch.key_of, _torch.storages_behind(tensor)))


class Sparse:
    """A sparse tensor as one call read it. It is held whole, and is never made again.

    Attributes:
        key: All that a kernel's memory may depend on.
        repeats: Whether its kernels give the same bits twice. A GPU's add atomically.
    """

    def __init__(self, tensor: Tensor) -> None:
        with _torch.modes_off():
            self._tensor = tensor.detach()  # an edit that gives `tensor` new parts leaves this one
            sizes = [each.nbytes() for each in _torch.storages_behind(tensor)]
            self.parts = parts_of(tensor)
            self.key = (
                tensor.shape,
                tensor.device,
                tensor.is_sparse and tensor.is_coalesced(),
                *sizes,
            )
        self.repeats = tensor.is_cpu
        self._room_bytes = _CHECKSUM_BYTES_PER_ROOT * math.isqrt(max(sizes))
        self._originals: list[Original] = []

    def watch(self, make_room: Callable[[int], None]) -> None:
        """Note its bits, before the call."""
        make_room(self._room_bytes)
        parts = (bytes_of(each) for each in _torch.storages_behind(self._tensor) if each.nbytes())
        self._originals = [Original(each, may_copy=False) for each in parts]
        for each in self._originals:
            each.share()

    def as_read(self, make_room: Callable[[int], None]) -> Tensor:
        make_room(self._room_bytes)
        parts = (each for each in _torch.storages_behind(self._tensor) if each.nbytes())
        then = [_torch.storage_id(each.tensor) for each in self._originals]
        if then != list(map(_torch.key_of, parts)) or any(map(Original.is_edited, self._originals)):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                f" inplace operation: a sparse tensor of shape {list(self._tensor.shape)} changed"
                " after forward read it, and checkmate_py needs it to recompute a tensor"
            )
        return self._tensor
