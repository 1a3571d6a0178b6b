"""The one store of what has been measured of kernels, for graphs and for live steps.

Every key includes the `settings` under which its entry was measured, so an entry is found only
where it holds. Planning runs a kernel alone, and the tape watches it inside a step, where a GPU
shows only an upper bound. So each makes keys of its own, and neither reads the other's entries.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from .. import _torch
from ..ir import switches
from . import allocator

T = TypeVar("T")

_MOST_ENTRIES = 3 * 4096

entries: dict[Hashable, Any] = {}
"""The oldest come first. It is a plain dict, since the tape reads it at every operator."""


def settings(on_gpu: bool) -> tuple[Any, ...]:
    """All in this process, beside a kernel's arguments, that its time and memory depend on."""
    sizing = (allocator.current(), _torch.blas_workspace_settings()) if on_gpu else None
    return torch.get_num_threads(), torch.get_default_dtype(), switches.read(), sizing


def put(key: Hashable, entry: Any) -> None:
    if len(entries) >= _MOST_ENTRIES:
        for old in list(entries)[: _MOST_ENTRIES // 4]:
            entries.pop(old, None)
    entries[key] = entry


def get_or_make(key: Hashable, make: Callable[[], T]) -> T:
    """An entry that is found counts as new again."""
    if (entry := entries.pop(key, None)) is None:
        entry = make()
    put(key, entry)
    return entry
