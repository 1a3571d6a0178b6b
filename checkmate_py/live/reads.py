"""The tensors that a block's rerun reads by itself, and what has become of them since forward."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor

from .. import _torch
from ..offload.copies import bytes_of
from ..regions.edits import RerunError
from ..tracing import writes
from ..tracing.cleanup import Cleanup
from ..tracing.writes import Original
from .keys import is_ordinary


class Reads:
    """A block's weights, buffers and constants. `witnesses` share the versions of other tensors.

    `earlier` watches, by storage, those that could already be written unseen.
    """

    def __init__(
        self, tensors: list[Tensor], witnesses: Sequence[Tensor], earlier: dict[int, Original]
    ) -> None:
        self._tensors = [*tensors, *witnesses]
        self._versions = _torch.versions(self._tensors)
        self._count, self._originals = len(tensors), earlier
        self.assigned: dict[int, tuple[Tensor, Tensor]] = {}
        self._copied: set[int] = set()
        self.is_stepped = False

    @cached_property
    def storage_ids(self) -> set[int]:
        """Few steps ask, and only when an edit is announced. That is before the edit is made."""
        return set(map(_torch.storage_id, filter(is_ordinary, self._tensors[: self._count])))

    def original(self, tensor: Tensor) -> Original:
        key = _torch.storage_id(tensor)
        if key not in self._originals:
            self._originals[key] = Original(bytes_of(tensor.untyped_storage()))
        return self._originals[key]

    def before_edit(self, tensor: Tensor) -> None:
        """An operator of forward is about to write it. Reruns get a copy, where that is cheap."""
        (original := self.original(tensor)).share()
        if original.copy is not None:
            self._copied.add(_torch.storage_id(tensor))

    def before_assignment(self, tensor: Tensor) -> None:
        self.assigned.setdefault(id(tensor), (tensor, tensor.detach()))

    def _edited(self) -> Iterator[Original]:
        return (each for each in self._originals.values() if each.is_edited())

    def is_lost_unseen(self) -> bool:
        """Whether one has been overwritten in a way that autograd would not notice."""
        return any(each.copy is None for each in self._edited())

    def is_edited_unseen(self) -> bool:
        """Whether one has changed at all in such a way."""
        return self.is_stepped or any(self._edited())

    def is_lost(self) -> bool:
        with _torch.function_modes_off():
            has_moved = (versions := _torch.versions(self._tensors)) != self._versions
            if has_moved and self._copied:
                rows = zip(self._tensors, versions, self._versions, strict=True)
                moved = (each for each, now, then in rows if now != then)
                has_moved = not self._copied.issuperset(map(_torch.storage_id, moved))
        return has_moved or self.is_stepped or self.is_lost_unseen()

    def restore(self, cleanup: Cleanup) -> None:
        """Until `cleanup` runs they hold what forward read. Afterwards, what the rerun has saved of
        them shows the edits, as what eager saved would."""
        if self.assigned:
            cleanup.enter(writes.with_data(list(self.assigned.values())))
        for each in self._edited():
            assert each.copy is not None
            with _torch.modes_off(), _torch.function_modes_off():
                cleanup.add(_overwrite, each.tensor, writes.copy_of(each.tensor))
            _overwrite(each.tensor, each.copy)


def edited_error() -> RerunError:
    return RerunError(
        "one of the variables needed for gradient computation has been modified by an inplace"
        " operation: a weight, buffer or input changed between forward and backward, and"
        " checkmate_py needs it to recompute a tensor. Edit a clone, or edit it after backward"
    )


def _overwrite(tensor: Tensor, contents: Tensor) -> None:
    with _torch.modes_off(), _torch.function_modes_off():
        tensor.copy_(contents)
