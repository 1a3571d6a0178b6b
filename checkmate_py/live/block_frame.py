"""What autograd holds of one call of any block, and what happens when backward comes to it."""

import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from torch import Tensor

from . import saving
from .passage import Opened, Stretch
from .reads import Reads
from .saving import Saved
from .tape import Tape
from .values import Value

T = TypeVar("T")


class Repeatable(Protocol):
    """Runs a block again. It gives, by number, the bundle and then those results that it made."""

    reads: Reads
    results: dict[int, weakref.ref[Value]]

    def __call__(self, *operands: Tensor) -> dict[int, Tensor]: ...


class BlockFrame(Stretch):
    """Only autograd holds it, so it goes when backward has passed through it.

    Attributes:
        bundle: Its claim on the value that stands for all that it saves. None until it has run.
        operands: Its claims on the tape's other values that its backward or a rerun reads.
        recipe: None if it cannot be rerun.
        was_skipped: The last backward came to it with nothing watching.
        spare_bytes: By how much its own tensors are smaller than the profile's.
    """

    is_block = True
    recipe: Repeatable | None = None

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self.bundle: Saved | None = None
        self.operands: list[Saved] = []
        self.was_skipped, self.spare_bytes = False, 0

    @property
    def value(self) -> Value:
        """The bundle's."""
        assert self.bundle is not None and self.bundle.cell is not None
        return self.bundle.cell.value

    def opening(self, fetch: Callable[[], T]) -> T:
        """Backward asks for what the block has saved, which `fetch` gets."""
        assert self.bundle is not None
        tape, enforcer = self.tape, self.tape.enforcer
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
            found = fetch()
            if is_first:
                record = tape.contents.step.record
                self.start = enforcer.mark()
                self.opened = Opened(floor_bytes, record.loose_bytes if record else 0)
            elif self.was_skipped and enforcer.in_backward:
                self.make_room((self.profile.after_bytes or 0) + self.spare_bytes)
        return found

    def make_room(self, nbytes: int) -> None:
        """If there is none for the profile's bound, the rest of its backward is watched."""
        if not self.tape.enforcer.may_take(nbytes):
            self.watch()

    def watch(self) -> None:
        self.is_sure = False
        if self.tape.resume_watching is not None:
            self.tape.resume_watching(self.nodes)

    def keep(self) -> bool:
        """It can no longer be rerun. Gives whether all that backward needs of it is still there."""
        if (operation := self.value.producer) is None:
            return True
        values = [value for _, each in operation.made if (value := each()) is not None]
        missing = [each for each in values if each.find() is None]
        if any(each.saves or not each.free_dependents() for each in missing):
            return False
        for each in values:
            if each not in missing:
                self.tape.contents.keep(each)
        return True

    def arrive(self) -> None:
        self.tape.enforcer.now = self.value.number
        self.was_skipped = self.is_sure and self.tape.resume_watching is not None
        if self.was_skipped:
            self.make_room(self.profile.before_bytes)
        elif self.profile.after_bytes is None or self.tape.contents.step.record is not None:
            self.begin_measuring()

    def leave(self) -> None:
        tape, opened, after_bytes = self.tape, self.opened, self.end_measuring()
        if self.was_skipped:
            tape.ledger.read_allocator()
        if opened is None or after_bytes is None:
            return
        if self.profile.after_bytes is None:
            self.learn(after_bytes, opened.floor_bytes)
        if record := tape.contents.step.record:
            record.reach_in_all(opened.loose_bytes + self.value.size + after_bytes)
