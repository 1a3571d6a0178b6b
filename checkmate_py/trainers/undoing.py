"""Put a trainer and its modules back as they were before a step that was only tried."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..api.control import Control
from ..guards.undoing import differs, refill
from ..ir import streams
from ..state.gradients import has_users_hooks
from ..tracing import writes
from ..tracing.restoring import restored

_DEPTH = 3  # TRL's metrics are lists in a dict in a dict
_MOST_ITEMS = 2**12  # a longer container is data


def modules_of(holder: object) -> list[nn.Module]:
    """Without DDP's wrapper, whose attributes must go on with its reducer."""
    found = (each for each in vars(holder).values() if isinstance(each, nn.Module))
    wrapper = nn.parallel.DistributedDataParallel
    return [*dict.fromkeys(each.module if isinstance(each, wrapper) else each for each in found)]


def can_undo(holder: object) -> bool:
    """A lazy weight would draw its values, and a gradient's hook may be an optimizer's step."""
    weights = (weight for each in modules_of(holder) for weight in each.parameters())
    return not any(nn.parameter.is_lazy(e) or has_users_hooks(e) for e in weights)


@contextlib.contextmanager
def undone(trainer: object, others: Iterable[object], control: Control) -> Iterator[None]:
    """Covers the attributes of these objects and of the trainer's modules, the containers and the
    tensors among those, gradients, and the shared generators."""
    modules = modules_of(trainer)
    with contextlib.ExitStack() as stack:
        values = [each for module in modules for each in stack.enter_context(restored(module))]
        values += (vars(each) for each in (trainer, *others) if hasattr(each, "__dict__"))
        found = [leaf for each in values for leaf in _restore_contents(each, stack, _DEPTH + 1)]
        generators = (each for each in found if isinstance(each, torch.Generator))
        stack.callback(streams.Bookmark(generators).rewind)
        tensors = {id(each): each for each in found if isinstance(each, Tensor)}.values()
        for weight in (each for each in tensors if each.is_leaf and each.requires_grad):
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        keeper = _Keeper(tensors, stack)
        for buffer in (each for module in modules for each in module.buffers()):
            keeper.before_write(buffer)  # a kernel may write it through a pointer
        stack.callback(_reshard, modules)
        try:
            writes.listen(keeper, reads_statistics=False)
            with control.announcing_writes(keeper.before_write):
                yield
        finally:  # the stack's own assignments are not to be undone
            writes.stop_listening(keeper)


def _restore_contents(value: Any, stack: contextlib.ExitStack, depth: int) -> Iterator[Any]:
    """Yields what is no container."""
    if not isinstance(value, dict | list | set | deque):
        yield value
    elif depth and len(value) <= _MOST_ITEMS:
        items = list(value.values() if isinstance(value, dict) else value)
        stack.callback(_refill, value, list(value), items)
        for each in items:
            yield from _restore_contents(each, stack, depth - 1)


def _refill(container: Any, keys: list[Any], items: list[Any]) -> None:
    """One that has not changed is left alone, since it may forbid edits."""
    if not isinstance(container, dict):
        if differs(container, items):
            refill(container, items)
    elif differs(container.values(), items):
        container.clear()
        container.update(dict(zip(keys, items, strict=True)))


def _reshard(modules: list[nn.Module]) -> None:
    """After a forward alone, FSDP2 has its gathered weights in the modules."""
    for each in (each for module in modules for each in module.modules()):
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
                self._stack.callback(_put_back, each.detach(), copy)

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        """A subclass, such as a quantized weight, repacks itself and keeps its values."""
        if id(tensor) in self._own and type(tensor) in (Tensor, nn.Parameter):
            self._stack.callback(setattr, tensor, "data", tensor.detach())

    def originals(self, tensor: Tensor) -> Iterable[writes.Original]:
        return ()

    def after_step(self, storage_ids: Set[int]) -> None:
        """The step that is tried has no update."""


def _put_back(tensor: Tensor, copy: Tensor) -> None:
    if not writes.have_same_bits(tensor.cpu(), copy):  # an expanded one could not be written
        tensor.copy_(copy)
