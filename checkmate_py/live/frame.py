"""One call of a block as autograd holds it."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import _torch
from ..regions.edits import RerunError
from ..tracing.bundles import bundled, unbundled
from . import saving
from .ending import Ending
from .passage import Opened, Stretch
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


class Frame(Stretch):
    """Only its tickets hold it, so it goes when backward has passed through it.

    Attributes:
        saved: What autograd has saved so far, in a first run that is off the tape.
        bundle: Its claim on the value that stands for all of that. None until that run has ended.
        operands: Its claims on the arguments that the tape may drop.
        last_save: The number of the first autograd node that came after all its tickets.
        most_saves: How many tensors its profile has saved. Beyond those, it wants `profile_bytes`.
        is_unlike: It has done other work than its profile's.
        was_skipped: The last backward came to it with nothing watching.
        spare_bytes: By how much its own tensors are smaller than the profile's.
    """

    is_block = True
    recipe: Recipe | None = None

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.tickets: list[weakref.ref[Ticket]] = []
        self.forms: list[Form] = []
        self.saved: list[Kept | None] = []
        self.bundle: Saved | None = None
        self.operands: list[Saved] = []
        self.has_unpacked_early = self.has_overflowed = self.was_skipped = False
        self.is_unlike, self.last_save = False, 0
        self.spare_bytes, self.most_saves, self.profile_bytes = 0, -1, 0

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
            self.saved.append(kept(tensor, may_be_looked_at=True))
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
        tape, enforcer = self.tape, self.tape.enforcer
        assert self.bundle.cell is not None
        value = self.bundle.cell.value
        with tape.lock:
            if tape.passage is not None:
                tape.passage()
            if self.was_skipped:
                tape.ledger.read_allocator()
            is_first = self.start is not None and self.opened is None
            if self.start is not None and is_first and self.profile.after_bytes is None:
                self.profile.before_bytes = enforcer.rise_since(self.start)
            saving.read(tape, [self.bundle, *self.operands])
            floor_bytes = enforcer.undroppable_bytes() if is_first else 0
            if value.producer is not None and self._needs_the_tape():
                with enforcer.unmeasured():
                    value.leave()
                    self._rerun_on_tape()
            else:
                self._hand_out(self._from_bundle())
            if is_first:
                record = tape.contents.step.record
                self.start = enforcer.mark()
                self.opened = Opened(floor_bytes, record.loose_bytes if record else 0)
            elif self.was_skipped and enforcer.in_backward:
                self._make_room((self.profile.after_bytes or 0) + self.spare_bytes)

    def _make_room(self, nbytes: int) -> None:
        """If there is none for the profile's bound, the rest of its backward is watched."""
        if not self.tape.enforcer.may_take(nbytes) and self.tape.resume_watching is not None:
            self.is_sure = False
            self.tape.resume_watching(self.nodes)

    def keep(self) -> bool:
        """It can no longer be rerun. Gives whether all that backward needs of it is still there."""
        assert self.bundle is not None and self.bundle.cell is not None
        if (operation := self.bundle.cell.value.producer) is None:
            return True
        values = [value for _, each in operation.made if (value := each()) is not None]
        missing = [each for each in values if each.find() is None]
        if any(each.saves or not each.free_dependents() for each in missing):
            return False
        for each in values:
            if each not in missing:
                self.tape.contents.keep(each)
        return True

    def _needs_the_tape(self) -> bool:
        """On the tape, a rerun can drop some of what it makes. That serves a backward for which a
        whole bundle may be too large, and one that is a part of forward and keeps all it reads."""
        tape, profile = self.tape, self.profile
        assert self.recipe is not None and self.bundle is not None and self.bundle.cell is not None
        if not tape.enforcer.in_backward:
            tape.profiles.for_speed &= not tape.watchers
            return tape.watchers > 0
        if self.is_unlike and self.recipe.layer is None:
            return True
        if not self.recipe.was_watched or tape.contents.step.follows:
            return False
        value, needed = self.bundle.cell.value, profile.after_bytes or profile.expected_bytes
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
        assert self.bundle is not None and self.bundle.cell is not None
        value, recipe = self.bundle.cell.value, self.recipe
        # A graph saves its inputs first, and reads them only if its module must run again.
        inputs = recipe.arguments(self.operands) if recipe and recipe.layer else []
        for _ in range(2):
            saved = unbundled(saving.storage_of(self.tape, value))
            pairs = zip(self.tickets[len(inputs) :], saved[len(inputs) :], strict=True)
            wanted = [each for known, each in pairs if each is not None and known() is not None]
            with _torch.function_modes_off():
                now = _torch.versions([each.witness for each in wanted])
            is_intact = now == [each.version for each in wanted]
            if value.producer is not None or not _torch.keeps_graph():
                value.leave()
            if is_intact:
                pairs = zip(self.tickets[len(inputs) :], saved[len(inputs) :], strict=True)
                return inputs + [self._tensor(e) if e and known() else None for known, e in pairs]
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
        if recipe.layer is not None:  # given only its inputs, it runs its module's own forward
            inputs, nothing = recipe.arguments(self.operands), bundled([], 0)
            self._hand_out([*inputs, *[nothing] * (len(self.tickets) - len(inputs))])
            return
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

    def arrive(self) -> None:
        assert self.bundle is not None and self.bundle.cell is not None
        enforcer = self.tape.enforcer
        enforcer.now = self.bundle.cell.value.number
        self.was_skipped = self.is_sure and self.tape.resume_watching is not None
        if self.was_skipped:
            self._make_room(self.profile.before_bytes)
        elif self.profile.after_bytes is None or self.tape.contents.step.record is not None:
            self.begin_measuring()

    def leave(self) -> None:
        tape, opened, after_bytes = self.tape, self.opened, self.end_measuring()
        if self.was_skipped:
            tape.ledger.read_allocator()
        if opened is None or after_bytes is None:
            return
        assert self.bundle is not None and self.bundle.cell is not None
        if self.profile.after_bytes is None:
            self.learn(after_bytes, opened.floor_bytes)
        if record := tape.contents.step.record:
            record.reach_in_all(opened.loose_bytes + self.bundle.cell.value.size + after_bytes)
