"""Put a trainer and its modules back as they were before a step that was only tried."""

import contextlib
from collections.abc import Iterable, Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..api.control import Control
from ..ir import streams
from ..state.gradients import has_users_hooks
from ..tracing import writes
from .reachable import Reachable

_SMALL = 2**16  # elements


def why_not_undone(trainer: object) -> str | None:
    """A lazy weight would draw its values, and a gradient's hook may be an optimizer's step."""
    found = Reachable(trainer)
    weights = (weight for each in found.modules for weight in each.parameters(recurse=False))
    if any(nn.parameter.is_lazy(each) or has_users_hooks(each) for each in weights):
        return "a weight is lazy or has a hook"
    return found.obstacle and f"its step can reach {found.obstacle}"


@contextlib.contextmanager
def undone(trainer: object, others: Iterable[object], control: Control) -> Iterator[None]:
    """Covers all that is `Reachable`, the tensors among that, gradients, and shared generators."""
    found = Reachable(trainer, others)
    with contextlib.ExitStack() as stack:
        for restore in torch.clear_autocast_cache, *found.restores:
            stack.callback(restore)
        stack.callback(streams.Bookmark(found.generators).rewind)
        for weight in (each for each in found.tensors if each.is_leaf and each.requires_grad):
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        keeper = _Keeper(found.tensors, stack)
        buffers = [each for module in found.modules for each in module.buffers(recurse=False)]
        for each in (*buffers, *filter(_may_be_statistics, found.tensors)):
            keeper.before_write(each)  # a kernel may write it through a pointer, or NumPy may
        stack.callback(_reshard, found.modules)
        try:
            writes.listen(keeper, reads_statistics=False)
            with control.announcing_writes(keeper.before_write):
                yield
        finally:  # the stack's own assignments are not to be undone
            writes.stop_listening(keeper)


def _may_be_statistics(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.numel() <= _SMALL and not tensor.is_meta


def _reshard(modules: list[nn.Module]) -> None:
    """After a forward alone, FSDP2 has its gathered weights in the modules."""
    for each in modules:
        if any(_torch.is_fsdps(kind.__module__) for kind in type(each).__mro__):
            getattr(each, "reshard", lambda: None)()


class _Keeper:
    """Has `stack` put back those of `tensors` that are written, or given other data."""

    def __init__(self, tensors: Iterable[Tensor], stack: contextlib.ExitStack) -> None:
        self._stack, self._unwritten = stack, dict[int, list[Tensor]]()
        for each in filter(_torch.is_ordinary, tensors):
            self._unwritten.setdefault(_torch.storage_id(each), []).append(each)
        self._own = {id(each) for some in self._unwritten.values() for each in some}

    def before_write(self, tensor: Tensor) -> None:
        key = _torch.storage_id(tensor) if _torch.is_ordinary(tensor) else None
        for each in self._unwritten.pop(key, ()) if key else ():
            if each.numel():
                copy = writes.copy_of(each.detach().cpu())
                self._stack.callback(_put_back, each, each.detach(), copy)

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        """A subclass, such as a quantized weight, repacks itself and keeps its values."""
        if id(tensor) in self._own and type(tensor) in (Tensor, nn.Parameter):
            self._stack.callback(setattr, tensor, "data", tensor.detach())

    def originals(self, tensor: Tensor) -> Iterable[writes.Original]:
        return ()

    def after_step(self, storage_ids: Set[int]) -> None:
        """The step that is tried has no update."""


def _put_back(tensor: Tensor, alias: Tensor, copy: Tensor) -> None:
    with torch.inference_mode(alias.is_inference()):
        if type(tensor) is Tensor and tensor.shape != alias.shape:
            tensor.data = alias
        if not writes.have_same_bits(alias.cpu(), copy):  # an expanded one could not be written
            alias.copy_(copy)
