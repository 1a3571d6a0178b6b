"""What stands in for a saved tensor until backward asks for it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import _torch
from ..capture.sandbox import capturing
from .edits import check_unedited

Saved = Callable[[], Tensor]


class Saver:
    """Saves tensors as autograd does. Subclasses save them otherwise, and nest.

    A rerun must see one stand-in for each tensor that the first run saved, whichever inner saver
    made it. So inner savers pass each to the `report` that they inherit.
    """

    drops_all = False

    def __init__(self, report: Callable[[Tensor, Saved], None] | None = None) -> None:
        self.report = report

    def save(self, tensor: Tensor) -> Saved:
        return partial(_unedited, tensor.detach(), _torch.version(tensor))

    def offloads(self, tensor: Tensor) -> bool:
        return False

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, operator.call)

    def _pack(self, tensor: Tensor) -> Saved:
        saved = self.save(tensor)
        if self.report is not None:
            self.report(tensor, saved)
        return saved


class _UsersHooks(Saver):
    """Saves tensors through the user's own saved-tensor hooks."""

    def __init__(self, pack: Callable[[Tensor], object], unpack: Callable[..., Tensor]) -> None:
        super().__init__()
        self.pack, self.unpack = pack, unpack

    def save(self, tensor: Tensor) -> Saved:
        return partial(self.unpack, self.pack(tensor.detach()))


def enclosing_saver() -> Saver | None:
    """The saver now in force, or None where a region or an offload range should just run.

    That is where nothing is saved, where `solve` is capturing a step that it will plan itself,
    and under torch.func, which forbids hooks.
    """
    if not torch.is_grad_enabled() or capturing() or _torch.under_transform():
        return None
    hooks = _torch.saved_tensor_hooks()
    if hooks is None:
        return Saver()
    owner = getattr(hooks[0], "__self__", None)
    if not isinstance(owner, Saver):
        return _UsersHooks(*hooks)
    return None if owner.drops_all else owner


def _unedited(tensor: Tensor, version: int) -> Tensor:
    check_unedited(tensor, version)
    return tensor
