"""Describe a call by all that its memory depends on, quickly enough to do it for every call."""

from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from ..costs.kernel import indexed
from ..tracing.tensors import has_storage
from .sparse import Sparse, is_sparse
from .traits import Traits

_BY_VALUE = {
    int,
    bool,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
}

_ordinary: dict[int, bool] = {}


def is_ordinary(tensor: Tensor) -> bool:
    keys = _torch.dispatch_keys(tensor).raw_repr()
    if (answer := _ordinary.get(keys)) is None:
        answer = _ordinary[keys] = _torch.is_ordinary(tensor)
    return answer


def storage_ids(tensors: list[Tensor]) -> list[int]:
    """Far quicker than asking which are ordinary. It has 0 for one that has no storage."""
    try:
        return list(map(_torch.storage_id, tensors))
    except RuntimeError:
        return [_torch.storage_id(each) if _torch.owns_storage(each) else 0 for each in tensors]


def plain(tensor: Tensor) -> Tensor | None:
    """The ordinary tensor that this is, or of which it is a conjugate or negative view."""
    if is_ordinary(tensor):
        return tensor
    if not (tensor.is_conj() or tensor.is_neg()) or not has_storage(tensor):
        return None
    with _torch.modes_off(), _torch.below_autograd(), _torch.sharing_versions():
        view = _torch.aten._neg_view(tensor) if tensor.is_neg() else tensor
        view = view.conj() if view.is_conj() else view
    return view if is_ordinary(view) else None


class Geometry(NamedTuple):
    """A tensor's geometry, and its place among the tensors of a call. `signs` say whether it is a
    conjugate and a negative view, and are None if it is neither."""

    place: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: Any
    signs: tuple[bool, bool] | None

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor = empty.set_(storage, self.offset, self.shape, self.stride)
        if self.signs:
            _torch.set_lazy_signs(tensor, *self.signs)
        return tensor


make_geometry = partial(tuple.__new__, Geometry)  # from a tuple, with no Python in between


def geometry_of(tensor: Tensor, place: int = 0, has_signs: bool = False) -> Geometry:
    signs = (tensor.is_conj(), tensor.is_neg()) if has_signs else None
    offset = tensor.storage_offset()
    return make_geometry((place, tensor.shape, tensor.stride(), tensor.dtype, offset, signs))


class Arguments:
    """One call's arguments, taken apart for the tape.

    Attributes:
        key: Equal for calls of the same kernel. Numbers that only enter arithmetic are left out,
            since a temperature or a count of tokens is new at every step.
        tensors: The ordinary tensors in order, with the `plain` one for a conjugate view.
        sparse: What stands for each sparse tensor.
        args: The arguments with a `Geometry` or a `Sparse` for each of those, as `kwargs` are too.
        has_others: Whether there is a nested tensor among them, or another odd object.
        numbers: How many of Python's numbers there are that autograd may save as tensors.
    """

    __slots__ = ("args", "has_others", "key", "kwargs", "numbers", "on_card", "sparse", "tensors")

    def __init__(self, traits: Traits, args: Any, kwargs: dict[str, Any], setting: int) -> None:
        parts: list[Any] = [traits.name, setting]
        self.tensors: list[Tensor] = []
        self.sparse: tuple[Sparse, ...] = ()
        self.has_others, self.on_card, self.numbers = False, False, 0
        self.args, self.kwargs = self._add(parts, args, traits.is_pointwise), kwargs
        if kwargs:
            parts += kwargs
            self.kwargs = dict(zip(kwargs, self._add(parts, kwargs.values(), False), strict=True))
            if is_card(device := kwargs.get("device")):
                # A rerun may be on a thread for which a bare "cuda" is another card.
                self.on_card, self.kwargs["device"] = True, indexed(device)
                parts.append(self.kwargs["device"])
        self.key = tuple(parts)

    def _add(self, parts: list[Any], values: Any, is_arithmetic: bool) -> list[Any]:
        found, tensors = [], self.tensors
        for each in values:
            kind = type(each)
            if kind in _BY_VALUE and not (is_arithmetic and kind is int):
                parts.append(each)
            elif kind is Tensor or isinstance(each, Tensor):
                if is_ordinary(each):
                    shape, stride, dtype = each.shape, each.stride(), each.dtype
                    parts += (shape, stride, dtype, card := each.get_device())
                    offset = each.storage_offset()
                    found.append(make_geometry((len(tensors), shape, stride, dtype, offset, None)))
                    tensors.append(each)
                    self.on_card |= card >= 0
                    continue
                each = self._add_odd(parts, each)
            elif kind is list or kind is tuple:
                parts.append(len(each))
                each = self._add(parts, each, False)
            elif kind is float and not is_arithmetic and not tensors:
                parts.append(each)  # the bounds of an `arange`
            else:
                parts.append(kind)
                is_number = kind in (float, int, complex)
                self.numbers += is_number
                self.has_others |= not is_number and kind is not torch.Generator
            found.append(each)
        return found

    def _add_odd(self, parts: list[Any], tensor: Tensor) -> Any:
        if (view := plain(tensor)) is not None:
            self._add(parts, [view], False)
            geometry = geometry_of(tensor, len(self.tensors) - 1, has_signs=True)
            parts.append(geometry.signs)
            return geometry
        parts += (tensor.dtype, tensor.layout, tensor.numel())
        if not is_sparse(tensor):
            self.has_others = True
            return tensor
        sparse = Sparse(tensor)
        self.sparse += (sparse,)
        parts += sparse.key
        return sparse


def is_card(device: Any) -> TypeGuard[torch.device]:
    return device is not None and device.type == "cuda"
