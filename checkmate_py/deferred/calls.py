"""A call of one of torch's functions that has been put off, and how to make it after all."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..ir import Layout
from .operands import Held

Autocast = tuple[torch.dtype | None, ...]
"""For the CPU and for CUDA. It is None where autocast is off."""

_KINDS = "cpu", "cuda"
_numbers = itertools.count()


def autocast_now() -> Autocast:
    return tuple(
        torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in _KINDS
    )


@contextlib.contextmanager
def as_then(autocast: Autocast, has_grad: bool, caches: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(has_grad))
        for kind, now, then in zip(_KINDS, autocast_now(), autocast, strict=True):
            if now != then:
                stack.enter_context(torch.autocast(kind, then, then is not None, caches and None))
        yield


class Result(NamedTuple):
    """One tensor of those that a deferred call returns."""

    call: "DeferredCall"
    place: int

    @property
    def form(self) -> "Form":
        return self.call.forms[self.place]


class Form(NamedTuple):
    """What is known of a result. Views of one another have the same `storage`.

    A *wide* one is about as large as the product, or the piece of that, which it comes from, and is
    not to exist. Any other is put off only so that it can share a pass.
    """

    layout: Layout
    requires_grad: bool
    storage: object
    is_wide: bool


class Effect(Flag):
    """What the operators of a call do to the rows of a tensor, which lie along its last dimension.
    One that `MAPS` makes each row from that row alone."""

    NONE = 0
    VIEWS = auto()
    COPIES = auto()
    MAPS = auto()
    OTHER = auto()


class OnACopy(NamedTuple):
    """An edit in place, as a function that returns the edited copy."""

    function: Callable[..., Any]

    def __call__(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        self.function(copy := tensor.clone(), *args, **kwargs)
        if copy.shape != tensor.shape:
            raise ValueError("an edit of its shape cannot be put off")
        return copy


@dataclass(eq=False, repr=False)
class DeferredCall:
    """Only its results and the calls that read those hold it.

    Attributes:
        leaves: Its arguments, as `spec` arranges them, with a `Result` or a `Held` for each tensor.
        width: How many elements the product has that its wide results come from.
        enter: Gives a context in which the limit that deferred it is in force.
        tensors: What the user holds of each result.
        obstacle: Its first operator that cannot run in tiles, with the user's line.
        line: The user's, as an error gives it.
        excluded_keys: The dispatcher's, when it was put off.
        hooks: FSDP's, which want to know when backward comes to it.
        was_tiled: A gradient has been planned that goes round its results.
    """

    function: Callable[..., Any]
    spec: Any
    leaves: list[Any]
    forms: list[Form]
    width: int
    enter: Callable[[], contextlib.AbstractContextManager[Any]]
    obstacle: str | None
    effect: Effect
    line: str
    autocast: Autocast = field(default_factory=autocast_now)
    excluded_keys: Any = field(default_factory=_torch.excluded_keys)
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    number: int = field(default_factory=_numbers.__next__)
    tensors: list[weakref.ref[Tensor] | None] = field(default_factory=list)
    hooks: list[Callable[..., Any]] = field(default_factory=list)
    was_tiled: bool = False

    @property
    def read(self) -> list[Result]:
        return [each for each in self.leaves if type(each) is Result]

    @property
    def reads_wide(self) -> bool:
        return any(each.form.is_wide for each in self.read)

    @property
    def results(self) -> list[Result]:
        return [Result(self, place) for place in range(len(self.forms))]

    def tensor(self, place: int) -> Tensor | None:
        return None if (known := self.tensors[place]) is None else known()

    def run(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """On these in place of its own, in their order."""
        given = iter(tensors)
        leaves = [next(given) if type(e) in (Result, Held) else e for e in self.leaves]
        args, kwargs = _torch.tree_unflatten(leaves, self.spec)
        with as_then(self.autocast, self.has_grad and torch.is_grad_enabled()):
            return tensors_of(self.function(*args, **kwargs))

    def operands(self, values: Mapping[Result, Tensor]) -> list[Tensor]:
        tensors = (each for each in self.leaves if type(each) in (Result, Held))
        return [each.get() if type(each) is Held else values[each] for each in tensors]


living: "weakref.WeakSet[DeferredCall]" = weakref.WeakSet()


def tensors_of(value: Any) -> list[Tensor]:
    return [each for each in _torch.tree_leaves(value) if isinstance(each, Tensor)]


def leading_to(results: Iterable[Result], known: Container[Result] = ()) -> list[DeferredCall]:
    """The calls that these need, in the order in which they were put off."""
    pending, found = [each for each in results if each not in known], set[DeferredCall]()
    for call, _ in pending:
        if call not in found:
            found.add(call)
            pending += (each for each in call.read if each not in known)
    return sorted(found, key=lambda call: call.number)


def held_results() -> list[Result]:
    """Those that the user still holds, the oldest first."""
    calls = sorted(living, key=lambda call: call.number)
    return [each for call in calls for each in call.results if call.tensor(each.place) is not None]


def related(results: Iterable[Result]) -> list[Result]:
    """The held results that have a call in common with these, or with one that has."""
    others = {each: set(leading_to([each])) for each in held_results()}
    calls, count = set(leading_to(results)), 0
    while count != (count := len(calls)):
        calls.update(*(own for own in others.values() if not calls.isdisjoint(own)))
    return [each for each in others if each.call in calls]


def computed(wanted: list[Result], known: Mapping[Result, Tensor]) -> dict[Result, Tensor]:
    """Run the calls as they were written. Each tensor on the way goes after its last reader."""
    calls, values = leading_to(wanted, known), dict(known)
    uses = Counter([*wanted, *(each for call in calls for each in call.read)])
    for call in calls:
        values.update(zip(call.results, call.run(call.operands(values)), strict=True))
        for hook in call.hooks:
            for each in (e for e in call.results if values[e].requires_grad):
                values[each].register_hook(hook)
        uses.subtract(call.read)
        values = {each: value for each, value in values.items() if uses[each]}
    return values


def least_bytes(wanted: list[Result]) -> int:
    """The most that the wide results of `computed` take at once, if nothing is saved."""
    calls = leading_to(wanted)
    uses = Counter([*wanted, *(each for call in calls for each in call.read)])
    held, sizes, peak = set[Result](), dict[object, int](), 0
    for call in calls:
        held.update(each for each in call.results if each.form.is_wide)
        for each in call.results:
            sizes.setdefault(each.form.storage, each.form.layout.nbytes)
        peak = max(peak, sum(map(sizes.__getitem__, {each.form.storage for each in held})))
        uses.subtract(call.read)
        held = {each for each in held if uses[each]}
    return peak
