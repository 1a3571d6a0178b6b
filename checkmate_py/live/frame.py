"""One call of a block as autograd holds it, and the way of a backward through such calls."""

import bisect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..regions.edits import RerunError
from . import saving
from .profiles import Profile
from .recipe import Form, Kept, Recipe, edited_error, form_of, kept, unbundled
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


class Frame:
    """Only its tickets hold it, so it goes when backward has passed through it.

    Attributes:
        saved: What autograd has saved so far, in a first run that is off the tape.
        bundle: Its claim on the value that stands for all of that. None until that run has ended.
        operands: Its claims on the arguments that the tape may drop.
        nodes: The numbers of its autograd nodes, and `before` the nodes that those lead to.
        is_sure: Its backward is known to fit what `profile` says, and so need not be watched.
        spare_bytes: By how much its own tensors are smaller than the profile's.
    """

    recipe: Recipe | None = None
    profile: Profile

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.tickets: list[weakref.ref[Ticket]] = []
        self.forms: list[Form] = []
        self.saved: list[Kept | None] = []
        self.bundle: Saved | None = None
        self.operands: list[Saved] = []
        self.nodes, self.before = range(0), list[Any]()
        self.is_sure = self.has_unpacked_early = False
        self.spare_bytes, self.expected_saves = 0, -1
        self._start: int | None = None
        self._gradients: dict[int, tuple[int, int]] = {}
        self._opened: tuple[int, int] | None = None

    def _ticket(self, tensor: Tensor, held: Saved | None) -> Ticket:
        ticket = Ticket()
        ticket.frame, ticket.held = self, held
        self.tickets.append(weakref.ref(ticket))
        self.forms.append(form_of(tensor))
        return ticket

    def pack_on_tape(self, tensor: Tensor) -> Ticket:
        return self._ticket(tensor, saving.pack(self.tape, tensor))

    def pack(self, tensor: Tensor) -> Ticket:
        if len(self.saved) == self.expected_saves:  # it is doing more than it did
            self.tape.enforcer.drop_bundles()
        self.saved.append(kept(tensor))
        return self._ticket(tensor, None)

    def dissolve(self) -> None:
        """The call is no block, and its tickets are only what they hold."""
        self._hand_out([each and each.tensor for each in self.saved])
        for ticket in filter(None, (each() for each in self.tickets)):
            ticket.frame = None

    def empty(self) -> None:
        self._hand_out([None] * len(self.tickets))

    def _hand_out(self, held: Iterable[Tensor | Saved | None]) -> None:
        for known, each in zip(self.tickets, held, strict=False):
            if (ticket := known()) is not None:
                ticket.held = each

    def open(self) -> None:
        """Fill the tickets, from the bundle or by a rerun."""
        if self.bundle is None:  # the block takes a gradient of its own
            self.has_unpacked_early = True
            self._hand_out([each and each.tensor for each in self.saved])
            return
        tape, enforcer = self.tape, self.tape.enforcer
        assert self.bundle.cell is not None
        value = self.bundle.cell.value
        with tape.lock:
            if tape.passage is not None:
                tape.passage()
            if self._start is not None and self._opened is None:
                self.profile.before_bytes = enforcer.rise_since(self._start)
            saving.read(tape, [self.bundle, *self.operands])
            floor_bytes = 0 if self._start is None else enforcer.undroppable_bytes()
            if value.producer is not None and self._needs_the_tape():
                value.leave()
                self._rerun_on_tape()
            else:
                self._hand_out(self._from_bundle())
            if self._start is not None and self._opened is None:
                record = tape.contents.step.record
                self._start = enforcer.mark()
                self._opened = floor_bytes, record.loose_bytes if record else 0
            elif self.is_sure and enforcer.in_backward:
                enforcer.make_room((self.profile.after_bytes or 0) + self.spare_bytes)

    def _needs_the_tape(self) -> bool:
        """On the tape, a rerun can drop some of what it makes. That serves a backward for which a
        whole bundle may be too large, and one that is a part of forward and keeps all it reads."""
        tape, profile = self.tape, self.profile
        assert self.recipe is not None and self.bundle is not None and self.bundle.cell is not None
        if not tape.enforcer.in_backward:
            tape.profiles.for_speed &= not tape.watchers
            return tape.watchers > 0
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

    def _from_bundle(self) -> list[Tensor | None]:
        """A tensor that has been edited since it was saved, as a result may be, is made again."""
        assert self.bundle is not None and self.bundle.cell is not None
        value = self.bundle.cell.value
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
                return [each and each.tensor for each in saved]
            del saved, wanted
            if value.producer is None:
                break
        raise edited_error()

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

    def arrive(self) -> None:
        """A backward has come to its first node."""
        assert self.bundle is not None and self.bundle.cell is not None
        enforcer = self.tape.enforcer
        enforcer.now = self.bundle.cell.value.number
        if self.is_sure:
            enforcer.make_room(self.profile.before_bytes)
        elif self.profile.after_bytes is None:
            self._start, self._opened = enforcer.mark(), None
            self._gradients = self._gradient_versions()

    def leave(self) -> None:
        """That backward has gone on to a node that is not its own."""
        tape, profile, start, self._start = self.tape, self.profile, self._start, None
        if start is None or self._opened is None:
            return
        floor_bytes, loose_bytes = self._opened
        after_bytes = tape.enforcer.rise_since(start) + self._added_bytes()
        most = max(profile.demand.total_bytes, profile.bundle_bytes + after_bytes)
        profile.fits = floor_bytes + profile.input_bytes + most <= tape.enforcer.ceiling.most_bytes
        profile.after_bytes = after_bytes
        if record := tape.contents.step.record:
            record.reach_in_all(loose_bytes + profile.bundle_bytes + after_bytes)

    def _added_bytes(self) -> int:
        """Gradients that were added to earlier ones would be new in another step."""
        now = self._gradient_versions()
        return sum(then[0] for key, then in self._gradients.items() if now.get(key) != then)

    def _gradient_versions(self) -> dict[int, tuple[int, int]]:
        with _torch.function_modes_off():
            weights = filter(torch.is_tensor, (each() for each in self.profile.weights))
            held = (each for each in weights if each.is_leaf and each.grad is not None)
            return {id(each): (each.nbytes, _torch.version(each.grad)) for each in held}


class Passage:
    """Follows one backward through a tape's frames. Call it as each node begins its work."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        ordered = sorted(frames, key=lambda each: each.nodes.start)
        self._starts = [each.nodes.start for each in ordered]
        self._frames = list(map(weakref.ref, ordered))
        self.has_frames = bool(ordered)
        self._current: Frame | None = None
        self._number: int | None = None

    def frame_of(self, node: Any) -> Frame | None:
        number = _torch.node_number(node)
        place = bisect.bisect_right(self._starts, number)
        frame = self._frames[place - 1]() if place else None
        return frame if frame is not None and number in frame.nodes else None

    def nodes_behind(
        self, roots: Iterable[Any], skips: Callable[[Frame], bool]
    ) -> tuple[list[Any], list[Any]]:
        """The nodes of an autograd graph, but for those of the frames that it `skips`. Of those it
        gives the ones by which a backward comes in."""
        found = list(dict.fromkeys(each for each in roots if each is not None))
        seen, nodes, entries = {None, *found}, [], []
        for node in found:
            frame = self.frame_of(node) if self.has_frames else None
            if frame is not None and skips(frame):
                entries.append(node)
                following = frame.before
            else:
                nodes.append(node)
                following = [each for each, _ in node.next_functions]
            for each in following:
                if each not in seen:
                    seen.add(each)
                    found.append(each)
        return nodes, entries

    def __call__(self, *_: Any) -> None:
        node = _torch.running_node()
        if node is None or hasattr(node, "variable") or _torch.node_number(node) == self._number:
            return
        self._number, frame = _torch.node_number(node), self.frame_of(node)
        if frame is not self._current:
            self.end()
            self._current = frame
            if frame is not None:
                frame.arrive()

    def end(self) -> None:
        frame, self._current = self._current, None
        if frame is not None:
            frame.leave()
