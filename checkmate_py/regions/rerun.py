"""Run a function keeping only its inputs, and run it again when backward needs what it saved.

This is the method of torch's non-reentrant checkpoint: forward builds the usual autograd graph,
with a ticket in place of each saved tensor, and one rerun fills all the tickets. It is written
anew because torch's reruns on the tensors as they are by then, and so repeats every edit in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..tracing import writes
from ..tracing.marks import record_if_traced
from ..tracing.tensors import dense_tensors
from .edits import EditWatcher, RerunError
from .inputs import KeptInputs
from .saving import Saved, Saver, enclosing_saver
from .surroundings import Surroundings


@torch.compiler.disable
def checkpoint(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    state: tuple[Any, ...] = (),
    *,
    offload: bool = False,
    preserve_rng_state: bool = True,
) -> Any:
    """Call `function(*args, *state)` as a region. With `offload`, `args` wait in host memory.

    `state` holds the modules and the weights that it uses.
    """
    options = {"offload": offload, "preserve_rng_state": preserve_rng_state}
    if (proxy := record_if_traced(checkpoint, function, args, state, **options)) is not None:
        return proxy
    outer = enclosing_saver()
    if outer is None:
        return function(*args, *state)
    modules = [each for item in state if isinstance(item, nn.Module) for each in item.modules()]
    if _initializes_lazily(modules):
        with EditWatcher():
            return function(*args, *state)
    inputs = KeptInputs(args, state, outer, offload)
    surroundings = Surroundings(modules, inputs.storages, preserve_rng_state)
    for each in dense_tensors((args, state)):
        surroundings.unseen.add(each)
    region = _Region(function, inputs, surroundings, outer)
    with region.hooks(), surroundings:
        result = function(*args, *state)
    region.finished = True
    writes.listen(surroundings.unseen, reads_statistics=False)
    return result


torch.fx.node.has_side_effect(checkpoint)


def _initializes_lazily(modules: Iterable[nn.Module]) -> bool:
    """A first call that makes weights could not be repeated."""
    lazy = nn.modules.lazy.LazyModuleMixin
    return any(isinstance(each, lazy) and each.has_uninitialized_params() for each in modules)


class _Ticket:
    """Stands in for one tensor that a region saved, and has a rerun make it when it is needed."""

    def __init__(self, region: _Region, tensor: Tensor) -> None:
        self.region, self.form = region, _form(tensor)
        self.saved: Saved | None = None

    def __call__(self) -> Tensor:
        if self.saved is None:
            self.region.rerun()
        saved = self.saved
        assert saved is not None
        if self.region.inputs is not None and self.region.finished:
            self.saved = None  # a retained graph goes back to holding only the inputs
        return saved()


class _Region(Saver):
    """One call of a checkpointed function, which saves tickets in place of tensors. Only its
    tickets hold it, so it goes when backward has passed through it.

    Regions nested in it just run during its first run. They become regions during its rerun, and
    their tickets then fill its own.
    """

    drops_all = True

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: KeptInputs,
        surroundings: Surroundings,
        outer: Saver,
    ) -> None:
        super().__init__(outer.report)
        self.function, self.surroundings = function, surroundings
        self.inputs: KeptInputs | None = inputs
        self.tickets: list[weakref.ref[_Ticket]] = []
        self.finished = False  # it is not, if the function itself takes a gradient

    def save(self, tensor: Tensor) -> Saved:
        ticket = _Ticket(self, tensor)
        self.tickets.append(weakref.ref(ticket))
        return ticket

    def rerun(self) -> None:
        if self.inputs is None:
            raise RerunError("backward has already failed in this region: run forward again")
        self.surroundings.unseen.check()
        filler = _Filler(list(self.tickets))
        saver = _RerunSaver(filler, self.surroundings)
        with torch.enable_grad():
            args = self.inputs.rebuild()
            if self.finished and not _torch.keeps_graph():
                self.inputs = None
            with self.surroundings.restored(), saver.hooks(), EditWatcher():
                self.function(*args)
        expected = len(filler.tickets)
        if filler.count < expected or (self.finished and filler.count > expected):
            raise _mismatch(f"{expected} tensors", f"{filler.count}")


class _Filler:
    """Hands what a rerun saves to the tickets of the first run, in order."""

    def __init__(self, tickets: list[weakref.ref[_Ticket]]) -> None:
        self.tickets, self.count = tickets, 0

    def __call__(self, tensor: Tensor, saved: Saved) -> None:
        ticket = self.tickets[self.count]() if self.count < len(self.tickets) else None
        self.count += 1
        if ticket is not None:
            if ticket.form != _form(tensor):
                raise _mismatch(f"a tensor of {ticket.form}", f"one of {_form(tensor)}")
            ticket.saved = saved


class _RerunSaver(Saver):
    """Saves for a rerun, with a copy of each tensor that is put back once the rerun ends."""

    def __init__(self, filler: _Filler, surroundings: Surroundings) -> None:
        super().__init__(filler)
        self.surroundings = surroundings

    def save(self, tensor: Tensor) -> Saved:
        rewinds = self.surroundings.rewinds(tensor)
        return super().save(tensor.detach().clone() if rewinds else tensor)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return None if tensor.is_nested else tuple(tensor.shape), tensor.dtype


def _mismatch(first: str, again: str) -> RerunError:
    return RerunError(
        f"a region saved {first} in forward, but {again} when backward ran it again:"
        " it must take the same path both times, so move what changes out of it"
    )
