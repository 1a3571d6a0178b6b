"""The parts of torch that no mode or hook reaches, replaced only while a live step needs it.

Each replacement does just what the original does, unless its caller is under a limit.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from .. import _torch
from ..capture import formulas, quantiles
from ..capture.sandbox import without_checkpoint, without_reentrant_checkpoint
from ..tracing.cleanup import Cleanup
from ..tracing.patching import Patches
from ..tracing.refusal import refusal
from .saving import unpack
from .watching import forward_tape, watch_in_force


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


def _reentrant_checkpoint(apply: Any, function: Any, preserve: Any, /, *inputs: Any) -> Any:
    if not _has_our_hooks():
        return apply(function, preserve, *inputs)
    return without_reentrant_checkpoint(function, preserve, *inputs)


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


def _quantile(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if forward_tape() is None:
        return function(*args, **kwargs)
    return quantiles.as_eager(function, *args, **kwargs)


def resize(original: Any, storage: torch.UntypedStorage, nbytes: int, /) -> Any:
    watch = watch_in_force()
    if watch is None or (tape := watch.find()) is None or storage.nbytes() == nbytes:
        return original(storage, nbytes)
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    is_fsdps = _torch.is_fsdps(frame.f_globals.get("__name__"))
    with tape.lock, _torch.modes_off(), _torch.function_modes_off():
        tape.contents.before_resize(storage, nbytes, is_fsdps)
        result = original(storage, nbytes)
        tape.contents.after_resize(storage)
    return result


def _clone_storage(clone: Any, storage: torch.UntypedStorage, /) -> torch.UntypedStorage:
    """`copy.deepcopy` takes a tensor's memory in this way, with no operator."""
    if (tape := forward_tape()) is None:
        return clone(storage)
    tape.enforcer.make_room(tape.ledger.size(storage.nbytes(), storage.device))
    tape.contents.after_resize(copy := clone(storage))
    return copy


def _cond(cond: Any, /, *args: Any, **kwargs: Any) -> Any:
    if forward_tape() is not None:
        raise refusal("torch.cond must be compiled, and a live step is not", "Write a plain `if`.")
    return cond(*args, **kwargs)


def when_grad_is_enabled(cleanup: Cleanup, begin: Callable[[], None]) -> None:
    """Call `begin` if this thread's own code switches autograd on before `cleanup` runs. That is
    how a forward inside a backward starts. Under other modes it is our rerun, or `begin` could not
    add a mode that outlasts them."""

    def place() -> tuple[Any, ...]:
        return threading.get_ident(), _torch.backward_number(), _torch.dispatch_modes()

    def switch(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if torch.is_grad_enabled() and place() == here:
            begin()  # it changes the modes, and so comes once

    here = place()
    patch = Patches(
        (torch.enable_grad, "__enter__", switch), (torch.set_grad_enabled, "__init__", switch)
    )
    cleanup.add(patch.release, cleanup)
    patch.hold(cleanup)


IN_FORWARD = Patches(
    _torch.eager_stance(),
    (torch, "cond", _cond),
    (torch.UntypedStorage, "clone", _clone_storage),
    (nn.Module, "__call__", _call_module),
    without_checkpoint(_has_our_hooks),
    (torch.utils.checkpoint.CheckpointFunction, "apply", _reentrant_checkpoint),
    (torch.autograd.graph, "disable_saved_tensors_hooks", _without_hooks),
    *((holder, name, _quantile) for holder in (torch, Tensor) for name in quantiles.NAMES),
    (*_torch.CROSS_ENTROPY, _as_eager),
    *((torch.linalg, name, _as_eager) for name in formulas.SPECTRA if hasattr(torch.linalg, name)),
)
