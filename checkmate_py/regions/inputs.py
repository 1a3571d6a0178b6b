"""Keep a region's inputs, and give each rerun the values that the first run was given."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir.sizes import layout_of
from ..tracing.tensors import has_storage, with_history
from ..tracing.tree import flatten, unflatten
from .edits import protect
from .host import Host, HostCopy, can_offload
from .saving import Saved, Saver


class KeptInputs:
    """Keeps a region's inputs for its reruns. `args` go through `saver`, or with `offload` to the
    host. The tensors in `state` stay."""

    def __init__(
        self, args: tuple[Any, ...], state: tuple[Any, ...], saver: Saver, offload: bool
    ) -> None:
        found, self._spec = flatten((*args, *state))
        weights = {id(item) for item in state}
        host = Host()
        by_storage: dict[int, dict[int, Tensor]] = {}
        for tensor in (leaf for leaf in found if isinstance(leaf, Tensor)):
            key = _torch.storage_id(tensor) if has_storage(tensor) else id(tensor)
            by_storage.setdefault(key, {})[id(tensor)] = tensor
        self.storages = set(by_storage)
        self._order = [id(leaf) for leaf in found]
        self._symbols = {id(leaf): leaf for leaf in found if not isinstance(leaf, Tensor)}
        self._groups = []
        for group in by_storage.values():
            tensors = list(group.values())
            if not weights.isdisjoint(group):
                self._groups.append(_Aliases(tensors, Saver().save, on_host=False))
            elif offload and all(map(can_offload, tensors)):
                self._groups.append(_Aliases(tensors, host.pack, on_host=True))
            else:
                self._groups.append(_Aliases(tensors, saver.save, saver.offloads(tensors[0])))

    def rebuild(self) -> tuple[Any, ...]:
        made = dict(self._symbols)
        for group in self._groups:
            made.update(zip(group.ids, group.rebuild(), strict=True))
        return unflatten(self._spec, [made[key] for key in self._order])


class _Aliases:
    """The inputs that share one storage. An edit of one must show in the others, in a rerun too."""

    def __init__(
        self, tensors: list[Tensor], save: Callable[[Tensor], Saved], on_host: bool
    ) -> None:
        self.ids = [id(tensor) for tensor in tensors]
        self._saved = [save(tensor) for tensor in tensors]
        self._needs_grad = [tensor.requires_grad for tensor in tensors]
        self._on_host = on_host
        self._contents: Saved | None = None
        if has_storage(tensors[0]):
            self._views = [(layout_of(tensor), tensor.is_conj()) for tensor in tensors]
            protect(tensors[0], self)

    def keep_copy(self, contents: Tensor) -> None:
        self._contents = HostCopy(contents) if self._on_host else lambda: contents
        self._saved = []

    def rebuild(self) -> list[Tensor]:
        if self._contents is None:
            pairs = zip(self._saved, self._needs_grad, strict=True)
            return [saved().detach().requires_grad_(needs_grad) for saved, needs_grad in pairs]
        flat = self._contents().clone()  # the rerun may edit it again
        bases: dict[tuple[torch.dtype, bool], Tensor] = {}
        tensors = []
        for (layout, conjugate), needs_grad in zip(self._views, self._needs_grad, strict=True):
            kind = layout.dtype, needs_grad
            if kind not in bases:
                base = flat.view(layout.dtype).detach()
                bases[kind] = with_history(base) if needs_grad else base
            view = bases[kind].as_strided(layout.shape, layout.stride, layout.offset)
            tensors.append(view.conj() if conjugate else view)
        return tensors
