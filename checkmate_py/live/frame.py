"""One call of a block that runs its own Python, as autograd holds it: by tickets."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import _torch
from ..regions.edits import RerunError
from ..tracing.bundles import unbundled
from . import saving
from .block_frame import BlockFrame
from .ending import Ending
from .reads import edited_error
from .recipe import Form, Kept, Recipe, form_of, kept
from .saving import Saved
from .tape import Tape
from .watching import Watch


class Ticket:
    """What autograd holds for a tensor that a block saved. It is empty until its frame opens."""

    __slots__ = ("__weakref__", "frame", "held")
    frame: "Frame | None"
    held: Tensor | Saved | None


def unpack(ticket: Ticket) -> Tensor:
    frame = ticket.frame
    if frame is not None and (ticket.held is None or frame.bundle is None):
        frame.open()
    held = ticket.held
    is_block = frame is not None and frame.bundle is not None
    if is_block and _torch.keeps_graph() and _torch.running_node() is not None:
        ticket.held = None  # a retained graph goes back to holding only the block's inputs
    assert held is not None
    return saving.unpack(held) if isinstance(held, Saved) else held


class Frame(BlockFrame):
    """Only its tickets hold it.

    Attributes:
        saved: What autograd has saved so far, in a first run that is off the tape.
        last_save: The number of the first autograd node that came after all its tickets.
        most_saves: How many tensors its profile has saved. Beyond those, it wants `profile_bytes`.
        is_unlike: It has done other work than its profile's.
    """

    recipe: Recipe | None = None

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.tickets: list[weakref.ref[Ticket]] = []
        self.forms: list[Form] = []
        self.saved: list[Kept | None] = []
        self.has_unpacked_early = self.has_overflowed = self.is_unlike = False
        self.last_save, self.most_saves, self.profile_bytes = 0, -1, 0

    def _ticket(self, tensor: Tensor, held: Saved | None) -> Ticket:
        ticket = Ticket()
        ticket.frame, ticket.held = self, held
        self.tickets.append(weakref.ref(ticket))
        self.forms.append(form_of(tensor))
        self.last_save = _torch.next_node_number()
        return ticket

    def pack_on_tape(self, tensor: Tensor) -> Ticket:
        if (survey := self.tape.survey) is not None:
            survey.ending = Ending()
        return self._ticket(tensor, saving.pack(self.tape, tensor))

    def pack(self, tensor: Tensor) -> Ticket:
        if 0 <= self.most_saves <= len(self.tickets) and not self.has_overflowed:
            # It is doing more than it did. With no room left it keeps nothing, as a checkpoint.
            self.has_overflowed = not self.tape.enforcer.drop_bundles(self.profile_bytes)
        if self.has_overflowed:
            self.saved.clear()
        else:
            self.saved.append(kept(tensor))
        return self._ticket(tensor, None)

    def dissolve(self) -> None:
        """Unless the call has become a block, its tickets are from now on only what they hold."""
        if self.bundle is not None:
            return
        self._hand_out([self._tensor(each) if each else None for each in self.saved])
        for ticket in filter(None, (each() for each in self.tickets)):
            ticket.frame = None

    def take_claims(self) -> list[Saved | None]:
        """Empty the tickets of a first run that was on the tape."""
        claims: list[Any] = [ticket and ticket.held for ticket in (e() for e in self.tickets)]
        self._hand_out([None] * len(self.tickets))
        return claims

    def _hand_out(self, held: Iterable[Tensor | Saved | None]) -> None:
        for known, each in zip(self.tickets, held, strict=False):
            if (ticket := known()) is not None:
                ticket.held = each

    def open(self) -> None:
        """Fill the tickets, from the bundle or by a rerun."""
        if self.bundle is None:  # the block takes a gradient of its own
            self.has_unpacked_early = True
            if self.has_overflowed:
                raise RerunError(
                    "a checkpointed function has begun to take a gradient of its own, and the"
                    " budget has no room for that: take it outside, or raise the budget"
                )
            self._hand_out([self._tensor(each) if each else None for each in self.saved])
            return
        self.opening(self._fetch)

    def _fetch(self) -> None:
        if self.value.producer is not None and self._needs_the_tape():
            with self.tape.enforcer.unmeasured():
                self.value.leave()
                self._rerun_on_tape()
        else:
            self._hand_out(self._from_bundle())

    def _needs_the_tape(self) -> bool:
        """On the tape, a rerun can drop some of what it makes. That serves a backward for which a
        whole bundle may be too large, and one that is a part of forward and keeps all it reads."""
        tape, profile = self.tape, self.profile
        assert self.recipe is not None
        if not tape.enforcer.in_backward:
            tape.profiles.for_speed &= not tape.watchers
            return tape.watchers > 0
        if self.is_unlike:
            return True
        if not self.recipe.was_watched or tape.contents.step.follows:
            return False
        value, needed = self.value, profile.after_bytes or profile.expected_bytes
        if needed is None:
            needed = profile.demand.total_bytes + 2 * profile.trained_bytes
        needed += 0 if value.find() else profile.demand.total_bytes
        value.locks += 1
        try:
            return not tape.enforcer.drop_bundles(needed + profile.input_bytes)
        finally:
            value.locks -= 1

    def _from_bundle(self) -> list[Any]:
        """A tensor that has been edited since it was saved, as a result may be, is made again."""
        value = self.value
        for _ in range(2):
            saved = unbundled(saving.storage_of(self.tape, value))
            pairs = zip(self.tickets, saved, strict=True)
            wanted = [each for known, each in pairs if each is not None and known() is not None]
            with _torch.function_modes_off():
                now = _torch.versions([each.witness for each in wanted])
            is_intact = now == [each.version for each in wanted]
            if value.producer is not None or not _torch.keeps_graph():
                value.leave()
            if is_intact:
                pairs = zip(self.tickets, saved, strict=True)
                return [self._tensor(e) if e and known() else None for known, e in pairs]
            del saved, wanted
            if value.producer is None:
                break
        raise edited_error()

    def _tensor(self, saved: Kept) -> Tensor:
        if isinstance(saved.tensor, Tensor):
            return saved.tensor
        operand = saving.unpack(self.operands[saved.tensor.place], is_for_node=False)
        with _torch.modes_off(), _torch.function_modes_off():
            return saved.tensor.on(operand.untyped_storage())

    def _rerun_on_tape(self) -> None:
        tape, recipe, saved = self.tape, self.recipe, list[Saved]()
        assert recipe is not None
        operands = [saving.unpack(each, is_for_node=False) for each in self.operands]
        watch = Watch(lambda: tape, is_backward=False)
        try:
            with tape.rerunning():
                recipe.run(operands, lambda each: saved.append(saving.pack(tape, each)), watch)
        except RerunError:
            if recipe.was_watched:
                raise
            self._hand_out(self._from_bundle())  # torch has taken another path under our mode
        else:
            self._hand_out(saved)
