"""Keep a tape's reruns right when a tensor that they read is written after forward."""

import weakref
from collections.abc import Iterator, Set
from typing import Any

from torch import Tensor

from .. import _torch
from ..offload.copies import bytes_of
from ..tracing.writes import Original, is_same_place
from . import remaking
from .keys import plain
from .reads import edited_error
from .saving import note_new_data
from .tape import Tape
from .traits import Traits
from .values import Value


class EditListener:
    """Hears of writes through `.data` and NumPy, and of optimizers' steps, for one tape."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._contents = tape, tape.contents
        self._exposed: list[weakref.ref[Value]] = []  # those that the tape has made

    def originals(self, tensor: Tensor) -> Iterator[Original]:
        key = _torch.storage_id(tensor)
        for frame in self._tape.frames_reading({key}):
            yield frame.recipe.reads.original(tensor)
        block = self._tape.ledger.blocks.get(key)
        cell = None if block is None else block.cell
        if block is None or (cell is not None and cell.is_exposed):
            return
        values = [
            v for v in self._contents.sources_in(key) if v.readers or _torch.is_weight(tensor)
        ]
        made = cell.value if cell is not None and cell.value.number >= 0 else None
        # During forward a value is armed, which shows any write.
        if made is not None and not made.is_armed and (made.saves or made.readers):
            values.append(made)
            self._exposed.append(weakref.ref(made))
        for value in values:
            if value.original is None:
                value.original = Original(
                    bytes_of(tensor.untyped_storage()), value.producer is None
                )
            yield value.original

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        if self._tape.survey is not None:
            self._tape.survey.object_to("it assigns to a tensor's .data")
        if not is_same_place(tensor, data):
            for frame in self._tape.frames_reading({_torch.storage_id(tensor)}):
                frame.recipe.reads.before_assignment(tensor)
                frame.is_sure = False
        block = self._tape.ledger.blocks.get(_torch.storage_id(tensor))
        if block is not None and block.cell is not None:
            note_new_data(self._tape, tensor, data)

    def after_step(self, storage_ids: Set[int]) -> None:
        for frame in self._tape.frames_reading(storage_ids):
            frame.recipe.reads.is_stepped = True
        for key in storage_ids:
            for value in self._contents.sources_in(key):
                value.version = -1

    def reads_statistics(self) -> bool:
        """Whether a rerun may read a norm's running statistics from the module itself."""
        operations = (
            operation for value in self._contents.sources() for operation in value.live_readers()
        )
        return any(each.profile.reads_statistics for each in self._tape.rerunnable_frames()) or any(
            operation.traits.known.without_statistics and not operation.args[5]
            for operation in operations
        )

    def before_forward(self) -> None:
        """Let go of what the user no longer holds, so that it can be dropped."""
        with _torch.modes_off(), _torch.function_modes_off():
            for value in self._watched():
                assert value.original is not None
                if _torch.use_count(value.original.tensor.untyped_storage()) == 1:
                    self._settle(value)

    def before_backward(self) -> None:
        """Raise now if a value is lost, and not once some gradients have been accumulated.

        A later backward of the same forward may never come to it.
        """
        is_first = self._contents.step.opening is not None
        with _torch.modes_off(), _torch.function_modes_off():
            lost = [each for each in self._watched() if not self._settle(each)]
            lost += [each for each in self._contents.sources() if not self._contents.settle(each)]
            edited = [
                each for each in self._tape.rerunnable_frames() if each.recipe.reads.is_lost()
            ]
            dropped = [each for each in edited if not each.keep()]
        self._exposed.clear()
        if lost and is_first:
            raise remaking.lost_error(lost[0])
        if is_first and any(each.recipe.reads.is_lost_unseen() for each in dropped):
            raise edited_error()

    def _watched(self) -> Iterator[Value]:
        values = (each() for each in self._exposed)
        return (each for each in values if each is not None and each.original is not None)

    def _settle(self, value: Value) -> bool:
        is_whole, value.original = self._contents.settle(value), None
        return is_whole


def before_write_in_backward(tape: Tape, traits: Traits, args: Any, kwargs: Any) -> None:
    """An optimizer that steps from a gradient's hook may write a weight that a rerun has yet to
    read. That rerun gets a copy."""
    if traits.is_asynchronous or traits.reshapes:
        return
    for tensor in (each for each in traits.written(args, kwargs) if plain(each) is not None):
        for value in tape.contents.sources_in(_torch.storage_id(tensor)):
            with tape.lock, _torch.modes_off():
                if not value.is_edited():
                    tape.contents.vacate(value)
