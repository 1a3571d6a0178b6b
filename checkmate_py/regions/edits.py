"""Copy a storage just before it is edited in place, if a rerun will need its old contents.

The edit itself goes to the real tensor, so later readers and other views see it as in eager.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch
from ..errors import CheckmateError
from ..ir import leaves, operators
from ..tracing.tensors import has_storage, whole_storage


class RerunError(CheckmateError, RuntimeError):
    """Backward cannot have what forward saw. Like torch's own errors, it is a RuntimeError."""


class Reader(Protocol):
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


def record_if_traced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under `symbolic_trace`, which also loads pickled graphs, make the call one node."""
    for leaf in leaves(args):
        if isinstance(leaf, torch.fx.Proxy):
            return leaf.tracer.create_proxy("call_function", function, args, kwargs)
    return None


class EditWatcher(_torch.TorchDispatchMode):
    """Announces each edit. It sits below autograd, so it also sees those that modules hide."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, _torch.OpOverload):
            _hand_out_copies(operators.written_arguments(op, args, kwargs))
        return op(*args, **kwargs)


def check_unedited(tensor: Tensor, version: int) -> None:
    if _torch.version(tensor) != version:
        raise RerunError(
            f"a tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an"
            " inplace operation since forward read it: edit a clone, or edit it after backward"
        )
