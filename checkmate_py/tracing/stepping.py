"""Hear of fused optimizers' steps, which edit weights without changing their versions."""

import functools
import weakref
from collections.abc import Set
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch


class Listener(Protocol):
    def after_edit(self, storage_ids: Set[int]) -> None: ...


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def listen(listener: Listener) -> None:
    """For as long as `listener` lives."""
    _install()
    _listeners.add(listener)


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _listeners:
        return
    groups = (each["params"] for each in optimizer.param_groups if each.get("fused"))
    stepped = (each for group in groups for each in group if each.grad is not None)
    if edited := set(map(_torch.storage_id, filter(_torch.is_ordinary, stepped))):
        for each in list(_listeners):
            each.after_edit(edited)
