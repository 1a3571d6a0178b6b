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
        for recipe in self._recipes_reading({key}):
            if recipe.originals[key] is None:
                recipe.originals[key] = Original(bytes_of(tensor.untyped_storage()), may_copy=False)
            yield recipe.originals[key]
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

    def _recipes_reading(self, keys: Set[int]) -> list[Any]:
        recipes = (each.recipe for each in self._tape.frames)
        return [
            each for each in recipes if each is not None and not keys.isdisjoint(each.originals)
        ]

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        if self._tape.survey is not None:
            self._tape.survey.object_to("it assigns to a tensor's .data")
        if not is_same_place(tensor, data):
            for recipe in self._recipes_reading({_torch.storage_id(tensor)}):
                recipe.is_stale = True
        block = self._tape.ledger.blocks.get(_torch.storage_id(tensor))
        if block is not None and block.cell is not None:
            note_new_data(self._tape, tensor, data)

    def after_step(self, storage_ids: Set[int]) -> None:
        for recipe in self._recipes_reading(storage_ids):
            recipe.is_stale = True
        for key in storage_ids:
            for value in self._contents.sources_in(key):
                value.version = -1

    def reads_statistics(self) -> bool:
        """Whether a rerun may read a norm's running statistics from the module itself."""
        operations = (
            operation for value in self._contents.sources() for operation in value.live_readers()
        )
        return any(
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
        self._exposed.clear()
        if lost and is_first:
            raise remaking.lost_error(lost[0])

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
