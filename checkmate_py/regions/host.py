"""Let saved tensors wait in host memory."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..costs.data import extent
from ..ir import Layout, leaves
from ..ir.sizes import layout_of
from ..offload import copies
from ..tracing.marks import record_if_traced
from ..tracing.tensors import has_storage, whole_storage
from ..tracing.tree import flatten
from .edits import EditWatcher
from .saving import Saved, Saver, enclosing_saver


@torch.compiler.disable
def offload(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    state: tuple[Any, ...] = (),
    *,
    inputs: bool,
    intermediates: bool,
) -> Any:
    """Call `function(*args, *state)`, and move to the host what it saves of the kinds chosen.

    `state` holds the modules and the weights that it uses. They stay where they are.
    """
    options = {"inputs": inputs, "intermediates": intermediates}
    if (proxy := record_if_traced(offload, function, args, state, **options)) is not None:
        return proxy
    outer = enclosing_saver()
    if outer is None:
        return function(*args, *state)
    choices = dict.fromkeys(_storages(flatten(args)[0]), inputs)
    choices |= dict.fromkeys(_storages(_weights(state)), False)
    blanks = _Blanks()
    with _Offloader(outer, choices, intermediates, blanks.storages).hooks(), blanks:
        return function(*args, *state)


torch.fx.node.has_side_effect(offload)


class HostCopy:
    """A flat tensor in host memory. Those who fetch it at the same time share one copy.

    With no plan to say when the tensor is next written or read, each copy is waited for at once.
    """

    def __init__(self, flat: Tensor) -> None:
        self.device, self._dtype = flat.device, flat.dtype
        self.host: copies.Stored | Tensor
        if _may_use_a_pool(flat):
            pool = copies.shared_pool(flat.device)
            self.host = copies.wait_for_store(copies.store_bytes(flat.view(torch.uint8), pool))
        else:
            home, pinned = "meta" if flat.is_meta else "cpu", flat.is_cuda
            self.host = torch.empty(flat.shape, dtype=flat.dtype, device=home, pin_memory=pinned)
            self.host.copy_(flat, non_blocking=pinned)
        self._fetched: Callable[[], Tensor | None] = lambda: None

    def __call__(self) -> Tensor:
        flat = self._fetched()
        if flat is None:
            if isinstance(self.host, Tensor):
                flat = self.host.to(self.device, non_blocking=self.device.type == "cuda")
            else:
                flat = copies.fetch(self.host).finish().view(self._dtype)
            self._fetched = weakref.ref(flat)
        return flat


def _may_use_a_pool(flat: Tensor) -> bool:
    """A CUDA graph would go on writing to memory that the pool has since lent to others."""
    if isinstance(flat, _torch.FakeTensor):
        return False
    return flat.is_cpu or (flat.is_cuda and not torch.cuda.is_current_stream_capturing())


class Host:
    """Packs tensors into host memory, with one copy for those that cover the same elements."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = (
            weakref.WeakKeyDictionary()
        )

    def pack(self, tensor: Tensor) -> Saved:
        flat, layout = whole_storage(tensor), layout_of(tensor)
        start, length = layout.offset, extent(layout)
        if 2 * length > len(flat):  # such as interleaved queries, keys and values
            start, length = 0, len(flat)
        known = self._copies.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        key = start, length, tensor.dtype, _torch.version(tensor)
        copy = known.get(key) or known.setdefault(key, HostCopy(flat[start : start + length]))
        layout = layout._replace(offset=layout.offset - start)
        return partial(_unpack, copy, layout, tensor.is_conj())


def can_offload(tensor: Tensor) -> bool:
    return has_storage(tensor) and tensor.numel() > 0 and not tensor.is_neg()


def _unpack(copy: HostCopy, layout: Layout, conjugate: bool) -> Tensor:
    tensor = copy().as_strided(layout.shape, layout.stride, layout.offset)
    return tensor.conj() if conjugate else tensor


class _Blanks(EditWatcher):
    """Knows the storages not yet written. RReLU saves one, its noise, and only then fills it."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if isinstance(op, _torch.OpOverload) and not op.is_view:
            if "empty" in op.__name__:
                self.storages.update(_storages([result]))
            else:
                self.storages.difference_update(_storages(leaves((args, kwargs, result))))
        return result


class _Offloader(Saver):
    """Saves the tensors of an offload range in host memory. `choices` says whether to offload each
    storage that is not an intermediate."""

    def __init__(
        self, outer: Saver, choices: dict[int, bool], intermediates: bool, blank: set[int]
    ) -> None:
        super().__init__(outer.report)
        self.outer, self.choices, self.intermediates = outer, choices, intermediates
        self.blank, self.host = blank, Host()

    def offloads(self, tensor: Tensor) -> bool:
        if not can_offload(tensor) or (storage := _torch.storage_id(tensor)) in self.blank:
            return False
        return self.choices.get(storage, self.intermediates)

    def save(self, tensor: Tensor) -> Saved:
        return self.host.pack(tensor) if self.offloads(tensor) else self.outer.save(tensor)


def _storages(values: Iterable[Any]) -> Iterator[int]:
    return map(_torch.storage_id, filter(has_storage, values))


def _weights(state: tuple[Any, ...]) -> Iterator[Any]:
    for item in state:
        if isinstance(item, nn.Module):
            yield from item.parameters()
            yield from item.buffers()
        else:
            yield item
