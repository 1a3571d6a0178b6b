"""The parts of torch that no mode or hook reaches, replaced only while a live step needs it.

Each replacement does just what the original does, unless its caller is under a limit.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from .. import _torch
from ..capture.sandbox import capturing, without_checkpoint, without_reentrant_checkpoint
from ..ir.blocks import Kind
from ..tracing.cleanup import Cleanup
from ..tracing.patching import Patches, generator_in
from ..tracing.refusal import refusal
from . import blocks, deferring, frame, layers, saving
from .tape import Tape
from .watching import forward_tape, tape_left, watch_in_force

_REENTRANT, _NO_CONTEXT = (
    torch.utils.checkpoint.CheckpointFunction,
    torch.utils.checkpoint.noop_context_fn,
)
_OPTIONS = {
    name
    for name, each in inspect.signature(torch.utils.checkpoint.checkpoint).parameters.items()
    if each.kind is each.KEYWORD_ONLY
} | {"preserve_rng_state"}


def _call_module(call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (tape := forward_tape()) is None:
        if (left := tape_left()) is not None and left.roll is not None and not capturing():
            left.roll.before_module(module)
        return call(module, *args, **kwargs)
    if tape.survey is not None:
        tape.survey.before_module(module)
    outer = tape.scopes.enter(module)
    try:
        tape.profiles.has_met_fsdp |= _torch.has_fsdp_hooks(module)
        if tape.survey is None and tape.takes_layers() and _tape_for_blocks():
            return layers.call_module(tape, call, module, args, kwargs)
        return call(module, *args, **kwargs)
    finally:
        tape.scopes.leave(outer)


def _has_our_hooks() -> bool:
    hooks = _torch.saved_tensor_hooks()
    if hooks is None or hooks[1] is not frame.unpack:
        return hooks is not None and hooks[1] is saving.unpack
    return forward_tape() is not None


def _tape_for_blocks() -> Tape | None:
    tape = forward_tape()
    if tape is None or tape.is_rerunning or not tape.profiles.for_memory:
        return None
    is_plain = torch.is_grad_enabled() and _has_our_hooks() and not _torch.under_transform()
    return tape if is_plain else None


def _object_to(cause: str) -> None:
    if (tape := forward_tape()) is not None and tape.survey is not None:
        tape.survey.object_to(cause)


@torch.compiler.disable  # as torch's checkpoint is
def _as_block(function: Any, /, *args: Any) -> Any:
    if (tape := _tape_for_blocks()) is None:
        return function(*args)
    return layers.call_checkpointed(tape, function, args)


def _checkpoint(checkpoint: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One with a context of its own, such as a selective one, is a plain call on the tape."""
    is_plain = kwargs.get("context_fn", _NO_CONTEXT) is _NO_CONTEXT and not kwargs.get("debug")
    if not (args and is_plain and kwargs.get("use_reentrant") is False and _has_our_hooks()):
        return checkpoint(*args, **kwargs)
    given = {name: each for name, each in kwargs.items() if name not in _OPTIONS}
    return _as_block(partial(args[0], **given) if given else args[0], *args[1:])


def _is_plain_call() -> bool:
    if (is_ours := _has_our_hooks()) and (tape := forward_tape()) and tape.survey:
        tape.survey.checkpoints += 1
    return is_ours


def _apply(apply: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if deferring.are_among((args, kwargs)):
        if _torch.is_ddps_idle_sink(kind, args):
            return deferring.round_ddps_sink(partial(apply, kind), args)
        deferring.make_real((args, kwargs), kind.__name__)
    tape = None if kwargs or kind is _REENTRANT else _tape_for_blocks()
    if tape is None or tape.survey or not tape.spares_the_host() or kind in tape.profiles.brief:
        return apply(kind, *args, **kwargs)
    return blocks.call(tape, Kind.FUNCTION, MethodType(apply, kind), args)


def _reentrant_checkpoint(apply: Any, function: Any, preserve: Any, /, *inputs: Any) -> Any:
    if not _has_our_hooks():
        return apply(function, preserve, *inputs)
    return without_reentrant_checkpoint(partial(_as_block, function), preserve, *inputs)


def _without_hooks(disable: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """`torch.func` refuses to run under saved-tensor hooks, so it keeps its own tensors."""
    _object_to("it uses torch.func")
    lifted = _torch.saved_tensor_hooks_lifted if _has_our_hooks() else contextlib.nullcontext
    with lifted():
        yield from disable(*args, **kwargs)


def resize(original: Any, storage: torch.UntypedStorage, nbytes: int, /) -> Any:
    watch = watch_in_force()
    if watch is None or (tape := watch.find()) is None or storage.nbytes() == nbytes:
        _unshare(storage)
        return original(storage, nbytes)
    caller: Any = sys._getframe(2)
    while caller.f_globals.get("__name__") == "torch.storage":
        caller = caller.f_back
    is_fsdps = _torch.is_fsdps(caller.f_globals.get("__name__"))
    with tape.lock, _torch.modes_off(), _torch.function_modes_off():
        tape.copy_for_deferred_calls(_torch.key_of(storage))
        tape.contents.before_resize(storage, nbytes, is_fsdps)
        _unshare(storage)
        result = original(storage, nbytes)
        tape.contents.after_resize(storage)
    return result


def _unshare(storage: torch.UntypedStorage) -> None:
    """A storage that is resized while it is copy-on-write fails at its next write."""
    if storage.nbytes() and storage.device.type in ("cpu", "cuda"):
        storage.data_ptr()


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
    (torch, "cond", _cond),
    (torch.UntypedStorage, "clone", _clone_storage),
    (nn.Module, "__call__", _call_module),
    (*_torch.checkpoint_call(), _checkpoint),
    without_checkpoint(_is_plain_call),
    (torch.autograd.Function, "apply", _apply),
    (_REENTRANT, "apply", _reentrant_checkpoint),
    (*generator_in(torch.autograd.graph.disable_saved_tensors_hooks), _without_hooks),
)
