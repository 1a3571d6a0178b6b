"""A real tensor as a deferred call has read it, whatever becomes of it before that call runs."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _torch
from ..regions.edits import RerunError

_LARGEST_SHARED = 2  # times a tensor's size, for a storage that a write would copy as a whole


class _Passing(torch.autograd.Function):
    """Has the values of its second argument, and hands its gradient to the first."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


_passing = _torch.bare_apply(_Passing)


class Held:
    """`tensor` is an alias, with the data and the place in autograd's graph that the operand had.
    `old` has its values, once it may be written."""

    living: ClassVar["weakref.WeakSet[Held]"] = weakref.WeakSet()

    def __init__(self, tensor: Tensor) -> None:
        self.is_weight, self._leaf = _torch.is_weight(tensor), None
        self._original = weakref.ref(_torch.base_of(tensor))
        if tensor.requires_grad and torch.is_grad_enabled():
            self.tensor = _passing(tensor, [tensor])
            self._leaf = tensor if tensor.is_leaf else None
        else:
            self.tensor = (
                nn.Parameter(tensor.detach(), False) if self.is_weight else tensor.detach()
            )
        self.old: Tensor | None = None
        self._version, self._place = _torch.version(tensor), _torch.storage_id(tensor)
        self.living.add(self)

    @classmethod
    def in_storage(cls, key: int) -> list["Held"]:
        return [each for each in cls.living if each.old is None and each._place == key]

    def get(self) -> Tensor:
        """A trained weight is given as itself while it is as it was, for autocast's cache."""
        tensor, leaf, old = self.tensor, self._leaf, self.old
        with _torch.modes_off():
            is_intact = old is None or _is_shared(tensor, old)
            is_same = leaf is not None and leaf.requires_grad and leaf.is_set_to(tensor)
        if old is None and _torch.version(tensor) != self._version:
            raise RerunError(
                "a tensor that was too large for the budget is read after one that it is made"
                " from has been modified by an inplace operation. Read it before that edit"
            )
        if old is None or is_intact:
            return leaf if leaf is not None and is_same else tensor
        return _passing(tensor, [old]) if tensor.requires_grad else old

    def copy(self, copied: Callable[[Tensor], Tensor]) -> None:
        self.old = copied(self.tensor.detach())

    def protect(self, copied: Callable[[Tensor], Tensor]) -> None:
        """Nobody is going to tell us of a write. Torch copies its own memory if that comes, as at
        the optimizer's step. Any other is `copied` now."""
        tensor = self.tensor.detach()
        if self.old is not None or _torch.version(tensor) != self._version:
            return
        storage = tensor.untyped_storage()
        is_torchs = storage.resizable() and not (tensor.is_cpu and _is_lent_out(tensor))
        if is_torchs and storage.nbytes() <= _LARGEST_SHARED * tensor.nbytes:
            self.old = _torch.lazy_clone(tensor)
            weakref.finalize(self, _release, self._original)
        else:
            self.copy(copied)


def _is_lent_out(tensor: Tensor) -> bool:
    return tensor.is_shared() or (torch.cuda.is_initialized() and tensor.is_pinned())


def _is_shared(tensor: Tensor, old: Tensor) -> bool:
    are_lazy = _torch.is_copy_on_write(tensor) and _torch.is_copy_on_write(old)
    return are_lazy and _torch.address(tensor) == _torch.address(old)


def _release(known: weakref.ref[Tensor]) -> None:
    """On a GPU, asking frees the block that a written tensor had shared."""
    if (tensor := known()) is not None:
        with _torch.function_modes_off():
            _torch.is_copy_on_write(tensor)
