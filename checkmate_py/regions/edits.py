"""Copy a storage just before it is edited in place, if a rerun will need its old contents.

The edit itself goes to the real tensor, so later readers and other views see it as in eager.
"""

import weakref
from collections.abc import Set
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from ..errors import CheckmateError
from ..ir import autocasting, leaves, operators
from ..tracing import writes
from ..tracing.marks import record_if_traced
from ..tracing.tensors import has_storage, whole_storage
from ..tracing.writes import EarlierAliases, Original


class RerunError(CheckmateError, RuntimeError):
    """Backward cannot have what forward saw. Like torch's own errors, it is a RuntimeError."""


class Reader(Protocol):
    """Something that a rerun reads, and that so needs a storage as it was before an edit."""

    def keep_copy(self, contents: Tensor) -> None:
        """Take the storage's old contents, which other readers share."""


_readers: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Reader]] = (
    weakref.WeakKeyDictionary()
)


def protect(tensor: Tensor, reader: Reader) -> None:
    """Hand `reader`, if it still lives, a copy of the storage before its next edit."""
    _readers.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(reader)


@torch.compiler.disable
def before_edit(value: Any) -> None:
    """Announce that the tensors in `value` are about to be edited in place."""
    if record_if_traced(before_edit, value) is None:
        _hand_out_copies(value)


torch.fx.node.has_side_effect(before_edit)


def _hand_out_copies(edited: Any) -> None:
    for tensor in filter(has_storage, leaves(edited)):
        if readers := list(_readers.pop(tensor.untyped_storage(), ())):
            contents = whole_storage(tensor).clone()
            for reader in readers:
                reader.keep_copy(contents)


class EditWatcher(_torch.TorchDispatchMode):
    """Announces each edit. It sits below autograd, so it also sees those that modules hide."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, _torch.OpOverload):
            _hand_out_copies(operators.written_arguments(op, args, kwargs))
        return autocasting.bound(op, autocasting.inside(op))(*args, **kwargs)


class UnseenEdits:
    """Notices writes through `.data` or NumPy to the tensors that one region reads."""

    def __init__(self) -> None:
        self._tensors: dict[int, weakref.ref[UntypedStorage]] = {}
        self._originals: dict[int, Original] = {}
        self._is_replaced = False
        self._earlier = EarlierAliases()

    def add(self, tensor: Tensor) -> None:
        if _torch.is_ordinary(tensor) and (key := _torch.storage_id(tensor)) not in self._tensors:
            self._tensors[key] = weakref.ref(tensor.untyped_storage())
            if original := self._earlier.original(tensor, is_weight=True):
                self._originals[key] = original

    def _watches(self, tensor: Tensor) -> bool:
        """A storage that has a copy, or that has gone to the host, is not read again."""
        known = self._tensors.get(_torch.storage_id(tensor))
        return known is not None and known() is not None and known() in _readers

    def originals(self, tensor: Tensor) -> list[Original]:
        if not self._watches(tensor):
            return []
        key = _torch.storage_id(tensor)
        return [self._originals.setdefault(key, Original(whole_storage(tensor), may_copy=False))]

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        """Any other tensor is held under an alias, which keeps the old data."""
        is_same = writes.is_same_place(tensor, data)
        if isinstance(tensor, torch.nn.Parameter) and self._watches(tensor) and not is_same:
            self._is_replaced = True

    def after_step(self, storage_ids: Set[int]) -> None:
        known = (self._tensors[key]() for key in storage_ids & self._tensors.keys())
        self._is_replaced |= any(each is not None and each in _readers for each in known)

    def check(self) -> None:
        read = (each for each in self._originals.values() if self._watches(each.tensor))
        if self._is_replaced or any(each.is_edited() for each in read):
            raise _edited("a weight, buffer or input")


def check_unedited(tensor: Tensor, version: int) -> None:
    if _torch.version(tensor) != version:
        raise _edited(f"a tensor of shape {tuple(tensor.shape)}")


def _edited(what: str) -> RerunError:
    return RerunError(
        f"{what} that backward needs has been modified by an inplace operation since forward read"
        " it: edit a clone, or edit it after backward"
    )
