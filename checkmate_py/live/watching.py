"""The dispatch modes through which a tape sees forward and backward."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .edits import before_write_in_backward
from .tape import Tape
from .traits import traits_of

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Watch(_torch.TorchDispatchMode):
    """The dispatch mode that hands each operator to its tape, which `find` gives if there is
    one."""

    supports_higher_order_operators = True

    def __init__(self, find: Callable[[], Tape | None], is_backward: bool) -> None:
        super().__init__()
        self.find, self.is_backward = find, is_backward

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
        with _torch.function_modes_off():
            if traits.is_free or _torch.makes_fakes() or (tape := self.find()) is None:
                return traits.call(*args, **kwargs)
            if not self.is_backward:
                return tape.forward(traits, args, kwargs)
            if traits.may_write:
                before_write_in_backward(tape, traits, args, kwargs)
            return tape.backward(traits, args, kwargs)


def watch_in_force() -> Watch | None:
    return next((each for each in _torch.dispatch_modes() if type(each) is Watch), None)


def is_live() -> bool:
    """Whether this code runs under a limit already. The outermost limit governs."""
    return watch_in_force() is not None


def forward_tape() -> Tape | None:
    watch = watch_in_force()
    return None if watch is None or watch.is_backward else watch.find()
