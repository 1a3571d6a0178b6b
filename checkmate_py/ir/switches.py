"""Torch's global settings that change what a kernel computes, such as TF32 and cuDNN's flags.

A plan runs each operator under the settings that eager would have given it, and a rerun under
those of its first run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from operator import call
from typing import Any

from .. import _torch
from . import autocasting

Switches = tuple[Any, ...]
"""The value of every switch. A custom operator's may end with the autocast inside it."""

_READERS = [reader for reader, _ in _torch.KERNEL_SWITCHES]


def read() -> Switches:
    return tuple(map(call, _READERS))


def write(*values: Any) -> None:
    for (reader, writer), value in zip(_torch.KERNEL_SWITCHES, values, strict=True):
        if reader() != value:
            writer(value)


@contextlib.contextmanager
def set_to(values: Switches | None) -> Iterator[None]:
    """Set the switches, unless `values` is None, and afterwards put them back as they were."""
    before, autocast = read(), ()
    try:
        if values is not None:
            write(*values[: len(before)])
            autocast = values[len(before) :]
        with autocasting.set_to(autocast):
            yield
    finally:
        write(*before)


@functools.cache
def bound(op: Any, values: Switches) -> Callable[..., Any]:
    """`op`, running under these switches."""

    def switched(*args: Any, **kwargs: Any) -> Any:
        with set_to(values):
            return op(*args, **kwargs)

    switched.__name__ = switched.__qualname__ = f"{op.__name__.partition('.')[0]}_switched"
    return switched
