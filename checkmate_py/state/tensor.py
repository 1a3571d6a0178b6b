"""A tensor that waits in host memory, and still names the device that it belongs on.

Any operator on it fetches it, runs that device's own kernel, and stores what was written.
"""

import copy
import sys
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .. import _torch
from ..errors import UnsupportedError
from ..ir import Layout, leaves, map_leaves, operators
from ..ir.sizes import layout_of
from .homes import Home, laid_out, may_move, norm_of, unseen

aten = _torch.aten

_HOME, _KIND, _IS_PARAMETER = "_checkmate_home", "_checkmate_kind", "_is_param"
_BY_INDEX = "_foreach_", "_fused_", "_amp_foreach_"
_SCALINGS = {
    *(aten.mul_.Tensor, aten.mul_.Scalar, aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar),
    *(aten.zero_.default, aten._foreach_zero_.default),
}


class OnHost(Tensor):
    """A gradient, a frozen weight or a part of an optimizer's state."""

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if "c10d" in op.namespace or torch.Tag.inplace_view in op.tags:
            _refuse(str(op))
        if op.is_view and isinstance(args[0], OnHost):
            return _view(op, args, kwargs)
        if op.__name__.startswith(_BY_INDEX) and isinstance(args[0], list | tuple):
            return _a_few_at_a_time(op, args, kwargs)
        if _is_a_scaling(op, args) and _is_whole(args[0]):
            home_of(args[0]).put_off(partial(_edit, op, _as_they_are(args[1:])))
            return args[0]
        return _fetched(op, args, kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Its old values stay with whoever holds them. A weight that keeps its layout goes on
        waiting, and anything else becomes the plain tensor that it was."""
        if isinstance(value, OnHost):
            _torch.swap_contents(self, at(home_of(value), layout_of(value)))
            vars(self)[_HOME] = home_of(value)
        elif _KIND in vars(self) and may_move(value) and layout_of(value) == layout_of(self):
            vars(self)[_HOME] = home = home_of(self).homes.keep(value)
            home.homes.settle()
        else:
            made = _as_it_was(self, value.detach())
            _torch.swap(self, made)
            for name in _HOME, _KIND, _IS_PARAMETER:
                vars(self).pop(name, None)

    def data_ptr(self) -> int:
        """Torch's race detector asks only so as to tell tensors apart."""
        if not _torch.is_the_sanitizer(sys._getframe(1)):
            _refuse("a kernel that takes its address")
        return 0

    def tolist(self) -> Any:
        return on_the_cpu(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """On a CPU torch's would share its memory, so an edit of this copy must not pass."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = self.is_cuda
        return array

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"OnHost({on_the_cpu(self)!r}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _as_it_was(self, on_the_cpu(self)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        home = home_of(self)
        if id(home) not in memo:
            memo[id(home)] = home.homes.keep(laid_out(home.on_the_cpu(), home.layout))
        twin = memo[id(self)] = at(memo[id(home)], layout_of(self))
        vars(twin).update(copy.deepcopy(attributes_of(self), memo))
        if _KIND in vars(self):
            _pose_as(twin, vars(self)[_KIND])
        return twin


_torch.allow_foreach(OnHost)


def _pose_as(tensor: Tensor, kind: type) -> None:
    vars(tensor).update({_KIND: kind, _IS_PARAMETER: True})
    tensor.__class__ = OnHost if kind is nn.Parameter else _waiting_kind(kind)


@cache
def _waiting_kind(kind: type) -> type:
    """Libraries know a quantized weight by its class, or by the name of that."""

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        if like.to(*args, **kwargs) is like:
            return self
        return _as_it_was(self, brought(self)).to(*args, **kwargs)

    return type(kind.__name__, (OnHost, kind), {"to": to})


def _as_it_was(waiting: Tensor, values: Tensor) -> Tensor:
    """A tensor of these values, with the class and the attributes that `waiting` had."""
    kind = vars(waiting).get(_KIND)
    made: Tensor = values if kind is None else _torch.as_subclass(kind, values)
    vars(made).update(attributes_of(waiting))
    return made.requires_grad_() if waiting.requires_grad else made


def at(home: Home, layout: Layout | None = None) -> OnHost:
    with torch.inference_mode(False):
        tensor: Any = _torch.without_storage(OnHost, *layout or home.layout)
    vars(tensor)[_HOME] = home
    return tensor


def home_of(tensor: Tensor) -> Home:
    home: Home = vars(tensor)[_HOME]
    return home


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    ours = _HOME, _KIND, _IS_PARAMETER
    return {name: each for name, each in vars(tensor).items() if name not in ours}


def send(weight: nn.Parameter, home: Home) -> None:
    """The very object that the user holds waits there from now on."""
    kind = type(weight)
    _torch.swap(weight, at(home))
    vars(weight)[_HOME] = home
    _pose_as(weight, kind)


def on_the_cpu(tensor: Any) -> Any:
    """A plain tensor in place of one that waits. Anything else is left as it is."""
    if not isinstance(tensor, OnHost):
        return tensor
    flat = home_of(tensor).on_the_cpu()
    with unseen():
        return laid_out(flat, layout_of(tensor))


def brought(tensor: Tensor) -> Tensor:
    """A plain tensor on its device."""
    flat = home_of(tensor).take()
    with unseen():
        return laid_out(flat, layout_of(tensor))


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"this tensor waits on the host, which rules out {what}. Use a clone of it, or give a"
        " budget at which it can stay on the device"
    )


def _is_whole(tensor: Any) -> bool:
    return isinstance(tensor, OnHost) and layout_of(tensor) == home_of(tensor).layout


def _is_a_scaling(op: Any, args: Any) -> bool:
    """Clipping then costs no copy, since the update fetches each gradient anyway."""
    factors = (each for each in args[1:] if isinstance(each, Tensor))
    is_plain = all(type(each) is Tensor and not each.dim() for each in factors)
    firsts = args[0] if isinstance(args[0], list | tuple) else args[:1]
    is_real = not any(torch.is_tensor(e) and e.is_complex() for e in args[1:])
    return op in _SCALINGS and is_plain and is_real and all(e.is_floating_point() for e in firsts)


def _as_they_are(args: Any) -> Any:
    return [each.clone() if isinstance(each, Tensor) else each for each in args]


def _edit(op: Any, args: Any, tensor: Tensor) -> None:
    op([tensor] if op.__name__.startswith(_BY_INDEX) else tensor, *args)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    home, layout = home_of(args[0]), layout_of(args[0])
    with unseen():
        shapeless = laid_out(torch.empty(home.nbytes, dtype=torch.uint8, device="meta"), layout)
        found = op(shapeless, *args[1:], **kwargs)

    def viewed(each: Tensor) -> Tensor:
        if each.is_conj() or each.is_neg():
            _refuse(str(op))
        return at(home, layout_of(each)._replace(device=layout.device))

    return list(map(viewed, found)) if isinstance(found, list) else viewed(found)


def _fetched(op: Any, args: Any, kwargs: Any) -> Any:
    waiting = {id(each): each for each in leaves((args, kwargs)) if isinstance(each, OnHost)}
    flats = {home: home.take() for home in dict.fromkeys(map(home_of, waiting.values()))}
    with unseen():
        real = {key: laid_out(flats[home_of(e)], layout_of(e)) for key, e in waiting.items()}
    given, named = map_leaves(lambda each: real.get(id(each), each), (args, kwargs))
    result = op(*given, **named)
    written = (e for e in operators.written_arguments(op, args, kwargs) if isinstance(e, OnHost))
    for home in dict.fromkeys(map(home_of, written)):
        has_a_norm = home.norm is not None and _torch.backward_number() >= 0
        norm = norm_of(laid_out(flats[home], home.layout)) if has_a_norm else None
        home.store(flats[home])
        home.norm = norm
        home.homes.settle(home.homes.window_bytes if _torch.backward_number() >= 0 else 0)
    originals = {id(each): waiting[key] for key, each in real.items()}
    return map_leaves(lambda each: originals.get(id(each), each), result)


def _a_few_at_a_time(op: Any, args: Any, kwargs: Any) -> Any:
    """For an operator on lists, which treats each index alone."""
    if any(isinstance(each, Tensor) and each.numel() > 1 for each in args):
        return _fetched(op, args, kwargs)
    tensors, results = args[0], dict[int, Any]()
    whole = {index: home_of(each) for index, each in enumerate(tensors) if _is_whole(each)}
    if _is_a_scaling(op, args):
        edit = partial(_edit, op, _as_they_are(args[1:]))
        for index, home in whole.items():
            results[index] = home.put_off(edit)  # type: ignore[func-returns-value]
    elif op is aten._foreach_norm.Scalar and list(args[1:]) in ([], [2]) and not kwargs:
        results = {i: home.norm.clone() for i, home in whole.items() if home.norm is not None}
    lists = [each for each in args if isinstance(each, list | tuple) and len(each)]
    for few in _groups(lists, [each for each in range(len(tensors)) if each not in results]):
        part = [[e[i] for i in few] if any(e is own for own in lists) else e for e in args]
        results.update(zip(few, _fetched(op, part, kwargs) or (), strict=False))
    returns = _torch.schema(op).returns
    return [results[index] for index in range(len(tensors))] if returns else None


def _groups(lists: list[Any], indices: list[int]) -> Iterator[list[int]]:
    group, nbytes = list[int](), 0
    for index in indices:
        homes = [home_of(each[index]) for each in lists if isinstance(each[index], OnHost)]
        nbytes += (own_bytes := sum(each.nbytes for each in homes))
        if group and homes and nbytes > homes[0].homes.window_bytes:
            yield group
            group, nbytes = [], own_bytes
        group.append(index)
    if group:
        yield group
