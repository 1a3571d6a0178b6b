"""Give a custom operator's kernel the autocast that it has in eager.

Autocast passes over an operator that has no rule for it, and then applies to the operators that its
kernel calls. But a dispatch mode runs with autocast off, and so do graphs and reruns.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch

Autocast = tuple[tuple[str, torch.dtype], ...]
"""Each kind of device on which it is enabled, with its dtype."""

_KINDS = "cpu", "cuda"
_TORCHS = ("aten", "prim", "prims", "profiler", "checkmate_py")


@functools.cache
def may_apply_inside(op: Any) -> bool:
    """Unpacking a quantized weight takes only lookups and elementwise products."""
    if not isinstance(op, _torch.OpOverload) or op.namespace in _TORCHS:
        return False
    return not (op.namespace == "bitsandbytes" and "dequant" in op.__name__)


def inside(op: Any) -> Autocast:
    """What the kernel of `op` would find in eager. Ask it in the dispatch mode that has `op`."""
    if not may_apply_inside(op):
        return ()
    with torch.overrides.enable_reentrant_dispatch():  # the dispatch keys that the caller had
        kinds = list(filter(torch.is_autocast_enabled, _KINDS))
    unruled = (each for each in kinds if not _torch.has_autocast_rule(op, each))
    return tuple((each, torch.get_autocast_dtype(each)) for each in unruled)


@contextlib.contextmanager
def set_to(autocast: Autocast) -> Iterator[None]:
    """With no cache, which would hold its casts where no budget counts them."""
    with contextlib.ExitStack() as stack:
        if autocast:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
        for kind, dtype in autocast:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
            torch.set_autocast_enabled(kind, True)
            torch.set_autocast_dtype(kind, dtype)
        yield


def bound(function: Callable[..., Any], autocast: Autocast) -> Callable[..., Any]:
    return functools.partial(_call, function, autocast) if autocast else function


def _call(function: Callable[..., Any], autocast: Autocast, /, *args: Any, **kwargs: Any) -> Any:
    with set_to(autocast):
        return function(*args, **kwargs)
