"""Learn what a call would return, from fake tensors, and whether it may be put off."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..ir import leaves, operators
from ..ir.descriptions import describe
from ..ir.sizes import layout_of
from ..passes.tiles import is_restated
from ..tracing.refusal import users_line
from .calls import Effect, Form, Result, tensors_of

NARROW = 0.45  # of a product's elements; a gated unit's half is still wide
_PLAIN = {bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.Size}
_PLAIN |= {torch.layout, torch.memory_format}
_ALIASES = _torch.aten.alias.default, _torch.aten.detach.default
_SOFTMAXES = _torch.aten._softmax.default, _torch.aten._log_softmax.default


class Foreseen(NamedTuple):
    """`same` has, for each result that is one of the arguments itself, its place among `leaves`.
    `multiplies` says that a product is among its operators, and `effect` what they do to a row."""

    result: Any
    forms: list[Form]
    same: dict[int, int]
    obstacle: str | None
    multiplies: bool
    effect: Effect


class _Notes(_torch.TorchDispatchMode):
    """Notes what the operators of one call do, to tensors of `wide` elements and others."""

    def __init__(self, given: list[Tensor], wide: float) -> None:
        super().__init__()
        self._given, self._wide = set(map(_torch.storage_id, given)), wide
        self.has_effects = self.multiplies = False
        self.obstacle: str | None = None
        self.effect = Effect.NONE

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, known = kwargs or {}, describe(op)
        if op.namespace != "prim":
            written = map(_torch.storage_id, operators.written_arguments(op, args, kwargs))
            self.has_effects |= operators.may_draw(op, args, kwargs)
            self.has_effects |= not self._given.isdisjoint(written)
            self.multiplies |= known.flops is not None
            is_wide = any(e.numel() > self._wide for e in leaves(args) if isinstance(e, Tensor))
            is_free = op.is_view or op is _torch.aten._unsafe_view.default
            self.effect |= _effect_of(op, args, is_free)
            if is_wide and not (known.splits or is_free or is_restated(op) or self.obstacle):
                self.obstacle = f"{op}{users_line()}"
        return op(*args, **kwargs)


def _effect_of(op: Any, args: Any, is_view: bool) -> Effect:
    if is_view:
        return Effect.MAPS if op in _ALIASES else Effect.VIEWS
    if op is _torch.aten.clone.default:
        return Effect.COPIES
    if op in _SOFTMAXES:
        return Effect.MAPS if args[1] in (-1, args[0].dim() - 1) else Effect.OTHER
    is_pointwise = torch.Tag.pointwise in op.tags or op is _torch.aten._to_copy.default
    return Effect.MAPS if is_pointwise else Effect.OTHER


@functools.cache
def _fake_mode() -> Any:
    return _torch.fake_mode_without_addresses(None)


def is_constant(value: Any) -> bool:
    if type(value) is slice:
        return all(map(is_constant, (value.start, value.stop, value.step)))
    return type(value) in _PLAIN


def foresee(
    function: Callable[..., Any], spec: Any, given: list[Any], width: int
) -> Foreseen | None:
    """`given` has a `Result` for each deferred tensor. None if the call must run now: it has an
    effect, needs values, returns something else than tensors, or raises."""
    with _torch.modes_off():
        forms = {
            place: _form_of(each) if isinstance(each, Tensor) else each.form
            for place, each in enumerate(given)
            if type(each) is Result or isinstance(each, Tensor)
        }
    modes = _torch.dispatch_modes()
    try:
        _torch.set_modes(())
        with _fake_mode(), torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing):
            fakes = {place: _fake(form) for place, form in forms.items()}
            args, kwargs = _torch.tree_unflatten([fakes.get(*e) for e in enumerate(given)], spec)
            with _Notes([*fakes.values()], NARROW * width) as notes:
                result = function(*args, **kwargs)
    except Exception:  # the real call raises it again, if the fault is the user's
        return None
    finally:
        _torch.set_modes(modes)
    made, devices = tensors_of(result), {each.layout.device for each in forms.values()}
    if notes.has_effects or not made or len(made) < len(_torch.tree_leaves(result)):
        return None
    bases = {_torch.storage_id(fakes[place]): form for place, form in forms.items()}
    places = {id(fake): place for place, fake in fakes.items()}
    pieces = (math.prod(each.layout.shape) for each in forms.values() if each.is_wide)
    found, most = [], NARROW * min(max(pieces, default=width), width)
    for each in made:
        key, layout = _torch.storage_id(each), layout_of(each)
        own = Form(layout, each.requires_grad, object(), each.numel() > max(most, 1))
        base = bases.setdefault(key, own)
        if base.storage is None or each.layout != torch.strided or layout.device not in devices:
            return None  # it is a view of a real tensor, or goes to another device
        found.append(own._replace(storage=base.storage, is_wide=base.is_wide))
    same = {at: places[id(each)] for at, each in enumerate(made) if id(each) in places}
    return Foreseen(result, found, same, notes.obstacle, notes.multiplies, notes.effect)


def _nothing(_: Any) -> Any:
    return None


def _form_of(tensor: Tensor) -> Form:
    return Form(layout_of(tensor), tensor.requires_grad, None, False)


def _fake(form: Form) -> Tensor:
    """It is no leaf, so that autocast does not keep it."""
    shape, stride, _, dtype, device = form.layout
    fake = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    if form.requires_grad:
        with torch.enable_grad():
            return torch.ops.aten.alias(fake.requires_grad_())
    return fake
