"""A real tensor as a deferred call has read it, whatever becomes of it before that call runs."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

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
    """A tensor with a history is held by an alias, which an edit in place leaves where it is in
    autograd's graph. `old` has its values, once it may be written."""

    living: ClassVar["weakref.WeakSet[Held]"] = weakref.WeakSet()

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor if tensor.grad_fn is None else _passing(tensor, [tensor])
        self.old: Tensor | None = None
        self.is_weight = _torch.is_weight(tensor)
        self._version, self._place = _torch.version(tensor), _torch.storage_id(tensor)
        self.living.add(self)

    @classmethod
    def in_storage(cls, key: int) -> list["Held"]:
        return [each for each in cls.living if each.old is None and each._place == key]

    def get(self) -> Tensor:
        tensor, old = self.tensor, self.old
        if old is None:
            if (_torch.version(tensor), _torch.storage_id(tensor)) != (self._version, self._place):
                raise RerunError(
                    "a tensor that was too large for the budget is read after one that it is made"
                    " from has been modified by an inplace operation. Read it before that edit"
                )
            return tensor
        with _torch.modes_off():
            is_shared = _torch.is_copy_on_write(tensor) and _torch.is_copy_on_write(old)
            if is_shared and _torch.address(tensor) == _torch.address(old):
                return tensor
        return _passing(tensor, [old]) if tensor.requires_grad else old

    def copy(self, copied: Callable[[Tensor], Tensor]) -> None:
        self.old = copied(self.tensor.detach())

    def share(self) -> None:
        """Have torch copy it if it is ever written, as a weight is by the optimizer's step."""
        tensor, storage = self.tensor.detach(), self.tensor.untyped_storage()
        is_whole = storage.nbytes() <= _LARGEST_SHARED * tensor.nbytes
        is_unedited = self.old is None and _torch.version(tensor) == self._version
        if is_unedited and is_whole and storage.resizable():
            self.old = _torch.lazy_clone(tensor)
            weakref.finalize(self, _release, weakref.ref(self.tensor))


def _release(known: weakref.ref[Tensor]) -> None:
    """On a GPU, asking frees the block that a written tensor had shared."""
    if (tensor := known()) is not None:
        with _torch.function_modes_off():
            _torch.is_copy_on_write(tensor)
