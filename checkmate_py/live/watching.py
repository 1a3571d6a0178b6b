"""The dispatch modes through which a tape sees forward and backward."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from ..capture import formulas, quantiles
from ..tracing.cleanup import Cleanup
from ..tracing.patching import Patches
from .edits import before_write_in_backward
from .tape import Tape
from .traits import as_called, traits_of

_THREAD = threading.local()
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Watch(_torch.TorchDispatchMode):
    """The dispatch mode that hands each operator to its tape, which `find` gives if there is
    one."""

    supports_higher_order_operators = True

    def __init__(self, find: Callable[[], Tape | None], is_backward: bool) -> None:
        super().__init__()
        self.find, self.is_backward = find, is_backward

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo would skip every frame, and its guards would fail."""
        return True

    def remove(self) -> None:
        """Take it off this thread's stack, if an interrupted `with` has left it there."""
        if self in (modes := _torch.dispatch_modes()):
            _torch.set_modes([each for each in modes if each is not self])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(op), kwargs or {}
        for kind in types:
            if issubclass(kind, _torch.FakeTensor):  # DTensor works out its shapes on these
                return op(*args, **kwargs)
            if kind.__torch_dispatch__ is not _PLAIN_DISPATCH and not traits.is_free:
                return NotImplemented  # we see the operators that the subclass turns this into
        if traits.sees_autocast:
            traits = as_called(traits)
        with _torch.function_modes_off():
            if traits.is_free or _torch.makes_fakes() or (tape := self.find()) is None:
                return traits.call(*args, **kwargs)
            if not self.is_backward:
                return tape.forward(traits, args, kwargs)
            if traits.may_write:
                before_write_in_backward(tape, traits, args, kwargs)
            return tape.backward(traits, args, kwargs)


def watch_in_force() -> Watch | None:
    for each in _torch.dispatch_modes():
        if type(each) is Watch:
            return each
    return None


def is_live() -> bool:
    """Whether this code runs under a limit already. The outermost limit governs."""
    return watch_in_force() is not None or is_off_tape()


def is_off_tape() -> bool:
    """Whether this code runs inside a block, in its first run or in a rerun."""
    return hasattr(_THREAD, "tape")


def tape_left() -> Tape | None:
    """The tape of the block whose first run this code is a part of."""
    return getattr(_THREAD, "tape", None)


def off_tape(cleanup: Cleanup, pack: Any, unpack: Any, tape: Tape | None = None) -> None:
    """Until `cleanup` runs, no tape sees an operator, and these hooks get what autograd saves."""
    if is_off_tape():
        cleanup.add(setattr, _THREAD, "tape", _THREAD.tape)
    else:
        cleanup.add(vars(_THREAD).pop, "tape", None)
    _THREAD.tape = tape
    cleanup.add(_torch.set_modes, modes := _torch.dispatch_modes())
    _torch.set_modes([each for each in modes if type(each) is not Watch])
    _torch.push_saved_tensor_hooks(cleanup.add, pack, unpack)


def forward_tape() -> Tape | None:
    watch = watch_in_force()
    return None if watch is None or watch.is_backward else watch.find()


def _runs_a_forward() -> bool:
    watch = watch_in_force()
    return watch is not None and (is_off_tape() or not watch.is_backward)


def _as_eager(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _runs_a_forward():
        return function(*args, **kwargs)
    with formulas.eager_forward(function, args, kwargs):
        return function(*args, **kwargs)


def _quantile(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _runs_a_forward():
        return function(*args, **kwargs)
    return quantiles.as_eager(function, *args, **kwargs)


# Under a dispatch mode, these functions would take paths that give other bits.
AS_EAGER = Patches(
    *((holder, name, _quantile) for holder in (torch, torch.Tensor) for name in quantiles.NAMES),
    (*_torch.CROSS_ENTROPY, _as_eager),
    *((torch.linalg, name, _as_eager) for name in formulas.SPECTRA if hasattr(torch.linalg, name)),
)
