"""The parts of torch that no mode or hook reaches, replaced only while a live step needs it.

Each replacement does just what the original does, unless its caller is under a limit.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from .. import _torch
from ..capture import formulas
from ..tracing.refusal import refusal
from .saving import note_new_data, unpack
from .watching import forward_tape, watch_in_force

Replacement = tuple[Any, str, Any]
"""The holder, the name, and either a function that takes the original and then its arguments, or a
value that is not callable."""

_ABSENT = object()


class Patches:
    """In force from the first `hold` to the last `release`, on whichever threads."""

    def __init__(self, *replacements: Replacement) -> None:
        self._replacements, self._holders, self._lock = replacements, 0, threading.RLock()
        self._installed: dict[int, tuple[Any, Any]] = {}

    def hold(self) -> None:
        with self._lock:
            self._holders += 1
            for index, (holder, name, function) in enumerate(self._replacements):
                if index not in self._installed:
                    original = getattr(holder, name)
                    patch = _in_place_of(original, function) if callable(function) else function
                    self._installed[index] = vars(holder).get(name, _ABSENT), patch
                    setattr(holder, name, patch)

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            for index in [] if self._holders else list(self._installed):
                (holder, name, _), (own, patch) = self._replacements[index], self._installed[index]
                if vars(holder).get(name) is patch:  # or someone has put theirs on top of it
                    del self._installed[index]
                    if own is _ABSENT:
                        delattr(holder, name)
                    else:
                        setattr(holder, name, own)


def _in_place_of(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return function(original, *args, **kwargs)

    return patch


def _call_module(call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (tape := forward_tape()) is None:
        return call(module, *args, **kwargs)
    outer = tape.scopes.enter(module)
    try:
        return call(module, *args, **kwargs)
    finally:
        tape.scopes.leave(outer)


def _has_our_hooks() -> bool:
    hooks = _torch.saved_tensor_hooks()
    return hooks is not None and hooks[1] is unpack


def _around_checkpointed(around: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (None for _ in range(1)) if _has_our_hooks() else around(*args, **kwargs)


def _reentrant_checkpoint(apply: Any, function: Any, preserve: Any, /, *inputs: Any) -> Any:
    if not _has_our_hooks():
        return apply(function, preserve, *inputs)
    tracked = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
    with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
        return function(*inputs)


@contextlib.contextmanager
def _without_hooks(disable: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """`torch.func` refuses to run under saved-tensor hooks, so it keeps its own tensors."""
    lifted = _torch.saved_tensor_hooks_lifted if _has_our_hooks() else contextlib.nullcontext
    with lifted(), disable(*args, **kwargs):
        yield


def _as_eager(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if forward_tape() is None:
        return function(*args, **kwargs)
    with formulas.eager_forward(function, args, kwargs):
        return function(*args, **kwargs)


def resize(original: Any, storage: torch.UntypedStorage, nbytes: int, /) -> Any:
    watch = watch_in_force()
    if watch is None or (tape := watch.find()) is None or storage.nbytes() == nbytes:
        return original(storage, nbytes)
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    is_fsdps = ".fsdp." in str(frame.f_globals.get("__name__"))
    with tape.lock, _torch.modes_off(), _torch.function_modes_off():
        tape.contents.before_resize(storage, nbytes, is_fsdps)
        result = original(storage, nbytes)
        tape.contents.after_resize(storage)
    return result


def _clone_storage(clone: Any, storage: torch.UntypedStorage, /) -> torch.UntypedStorage:
    """`copy.deepcopy` takes a tensor's memory in this way, with no operator."""
    if (tape := forward_tape()) is None:
        return clone(storage)
    tape.meter.make_room(tape.ledger.size(storage.nbytes(), storage.device))
    tape.contents.after_resize(copy := clone(storage))
    return copy


def _assign_data(tensor: Tensor, data: Tensor) -> None:
    if (tape := forward_tape()) is not None:
        note_new_data(tape, tensor, data)
    _torch.DATA.__set__(tensor, data)


def _cond(cond: Any, /, *args: Any, **kwargs: Any) -> Any:
    if forward_tape() is not None:
        raise refusal("torch.cond must be compiled, and a live step is not", "Write a plain `if`.")
    return cond(*args, **kwargs)


IN_FORWARD = Patches(
    _torch.eager_stance(),
    (Tensor, "data", property(_torch.DATA.__get__, _assign_data)),
    (torch, "cond", _cond),
    (torch.UntypedStorage, "clone", _clone_storage),
    (nn.Module, "__call__", _call_module),
    (torch.utils.checkpoint, _torch.checkpoint_generator_name(), _around_checkpointed),
    (torch.utils.checkpoint.CheckpointFunction, "apply", _reentrant_checkpoint),
    (torch.autograd.graph, "disable_saved_tensors_hooks", _without_hooks),
    (*_torch.CROSS_ENTROPY, _as_eager),
    *((torch.linalg, name, _as_eager) for name in formulas.SPECTRA if hasattr(torch.linalg, name)),
)
