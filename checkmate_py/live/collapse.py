"""Take back what the tape has noted of a call, so that one operation can stand in its place."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .. import _torch
from .keys import is_ordinary
from .ledger import Block
from .recipe import Kept
from .saving import Saved
from .tape import Tape
from .values import Value


class Start:
    """Where a tape stood when a call began. The values that it has made since are the call's own.

    `mark` is for `Enforcer.rise_since`.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape, self._step, usage = tape, tape.contents.step, tape.enforcer.usage
        self._first, self._place = tape.contents.count, self._step.place()
        self._usage = usage.saved_bytes, usage.largest_bytes
        self._calls = self._step.record.place() if self._step.record else 0
        self._lasting: dict[int, Block] = {}
        self._read: list[Any] = []
        self.mark = tape.enforcer.mark()

    def _own(self) -> list[Value]:
        values = (each() for each in self._step.values[self._first - self._step.base :])
        return [each for each in values if each is not None and each.number >= 0]

    def _is_own(self, tensor: Tensor) -> bool:
        block = self._tape.ledger.blocks.get(_torch.storage_id(tensor))
        return bool(block and block.cell and block.cell.value.number >= self._first)

    def made_among(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        """By their places, the tensors whose storages the call has made."""
        return {
            n: each for n, each in enumerate(tensors) if is_ordinary(each) and self._is_own(each)
        }

    def is_exposed(self, made: Iterable[Tensor]) -> bool:
        return any(self._tape.contents.cell_of(each).is_exposed for each in made)

    def saved_among(self, claims: list[Any]) -> set[Value]:
        values = (each.cell.value for each in claims if each is not None and each.cell is not None)
        return {each for each in values if each.number >= self._first}

    def undroppable_bytes(self) -> int:
        """What the tape holds of the call's own making, and could not make again."""
        leaves = (each.find() for each in self._own() if each.producer is None)
        return sum(each.nbytes() for each in leaves if each and not _torch.is_viewed(each))

    def collapse(self, claims: list[Any], results: dict[int, Tensor]) -> list[Kept | None] | None:
        """Empty `claims`, and give what they stood for. None if some of that has been dropped."""
        tape, step, usage = self._tape, self._step, self._tape.enforcer.usage
        own, returned = self._own(), set(map(_torch.storage_id, results.values()))
        viewed = (each.block for each in own if (s := each.find()) and _torch.is_viewed(s))
        self._lasting = {each.key: each for each in viewed if each and each.key not in returned}
        is_whole = all(each.find() is not None for each in self.saved_among(claims))
        saved = [each and _kept(each) for each in claims] if is_whole else None
        claims.clear()
        for value in own:
            tape.contents.disown(value)
        step.go_back(self._place)
        usage.saved_bytes, usage.largest_bytes = self._usage
        if step.record is not None:
            self._read, loose = step.record.go_back(self._calls, self._first)
            self._lasting |= {each.key: each for each in loose}
        return saved

    def record_the_rest(self) -> None:
        """After the block's own operation: what else it has freed, and what it has left behind."""
        if (record := self._step.record) is not None:
            record.hold(self._read)
            for block in self._lasting.values():
                record.appear(block)


def _kept(saved: Saved) -> Kept:
    if saved.cell is None:
        return Kept(saved.tensor, saved.tensor, saved.version)
    storage = saved.cell.value.find()
    assert storage is not None
    return Kept(saved.geometry.on(storage), saved.tensor, saved.version)
