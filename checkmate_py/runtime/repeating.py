"""Tell whether a graph's forward can be run a second time, and give it the same random numbers."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..ir import draws, operators, written_sources
from ..ir.descriptions import describe
from ..planning.prepared import Prepared
from ..planning.solution import Solution


class _Traits(NamedTuple):
    generators: list[torch.Generator]
    draws_on_card: bool
    obstacle: str | None

    def is_recorded(self) -> bool:
        """A generator cannot be copied while a CUDA graph is recorded."""
        return self.draws_on_card and torch.cuda.is_current_stream_capturing()


_traits: weakref.WeakKeyDictionary[Prepared, _Traits] = weakref.WeakKeyDictionary()


def _traits_of(prepared: Prepared) -> _Traits:
    if (traits := _traits.get(prepared)) is None:
        step = prepared.eager
        drawing = (c for c in step.forward if operators.may_draw(c.op, c.args, c.kwargs))
        generators = list(dict.fromkeys(map(operators.generator_for, drawing)))
        on_card = any(each.device.type == "cuda" for each in generators)
        traits = _traits[prepared] = _Traits(generators, on_card, _obstacle(prepared))
    return traits


def _obstacle(prepared: Prepared) -> str | None:
    """With several outputs, forward keeps the results of the calls that cannot be repeated."""
    step = prepared.eager
    if written_sources(step.backward):
        return "its backward edits a buffer"
    for call in step.forward:
        if step.differentiable == 1 and not (call.is_marker or describe(call.op).is_pure):
            return f"it calls {call.label}, which allow_rerun has not allowed"
    return None


def copied_sources(solution: Solution) -> tuple[int, ...]:
    """Those that forward edits, and of which it keeps the old values for a second forward.

    The boundary's workspace is the room for the copies. An old stored plan may have none.
    """
    prepared = solution.prepared
    if not prepared.replayed or prepared.step.differentiable > 1:
        return prepared.replayed
    return prepared.replayed if solution.prices.workspace_bytes[len(prepared.step.forward)] else ()


def why_not_again(solution: Solution, sources: list[Tensor]) -> str | None:
    """What keeps a forward that begins now from being run a second time, if anything does."""
    prepared = solution.prepared
    traits, volatile = _traits_of(prepared), prepared.volatile
    if prepared.superseded and copied_sources(solution) != prepared.superseded:
        return "it both reads and edits a large tensor"
    if len(set(map(_torch.storage_id, map(sources.__getitem__, volatile)))) < len(volatile):
        return "it edits a tensor that shares its memory with another"
    if _torch.has_saved_tensor_hooks():
        return "hooks have packed what it saved"
    if traits.is_recorded():
        return "a CUDA graph cannot draw its random numbers twice"
    return traits.obstacle


class RandomStates:
    """Those of the generators that a forward draws from, as it begins now and as it ends."""

    def __init__(self, prepared: Prepared) -> None:
        traits = _traits_of(prepared)
        self.generators, self.are_kept = traits.generators, not traits.is_recorded()
        self._first = self._last = self._copies()

    def after_forward(self) -> None:
        self._last = self._copies()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        with ExitStack() as stack:
            for generator, state in zip(self.generators, self._first, strict=True):
                stack.enter_context(draws.set_aside(generator))
                generator.set_state(state.get_state())
            yield

    def has_drawn_the_same(self) -> bool:
        """Whether a second forward has left them as the first did. If not, another thread drew."""
        pairs = zip(self.generators, self._last, strict=True)
        return all(torch.equal(now.get_state(), then.get_state()) for now, then in pairs)

    def _copies(self) -> list[torch.Generator]:
        return list(map(torch.Generator.clone_state, self.generators)) if self.are_kept else []
