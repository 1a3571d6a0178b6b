"""Find out which of the tensors that a graph's forward read have been changed before backward.

Eager's backward reads such a tensor as it is by then, but finds the activations as forward made
them. So a rerun needs the old values.
"""

from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _torch
from ..lowering.reads import Reads
from ..tracing import writes
from ..tracing.tensors import whole_storage
from ..tracing.writes import EarlierAliases, Original


class Edit(NamedTuple):
    """A change to one tensor between forward and backward. `old` is what forward read, or None if
    that is lost. `new` is what has been written in place, if anything has. One that `is_assigned`
    has been given another storage by `.data = `."""

    old: Tensor | None
    new: Tensor | None
    is_assigned: bool


def edited_error(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace"
        f" operation: {what} changed between the planned module's forward and its backward"
    )


class Edits:
    """Watches one call's sources, all but those that forward itself writes, and its outputs."""

    def __init__(
        self, sources: list[Tensor], outputs: list[Tensor], reads: Reads, own: Set[int]
    ) -> None:
        self._sources, self._own = sources, own
        self._keys = list(map(_torch.storage_id, sources))
        self._versions = _torch.versions(sources)
        self._output_keys = {_torch.storage_id(outputs[i]): i for i in reads.outputs_again}
        self._places: dict[int, list[int]] | None = None
        self._indices: dict[int, int] | None = None
        self._originals: dict[int, Original] = {}
        self._outputs: dict[int, Original] = {}
        self._assigned: set[int] = set()
        self._stepped: set[int] = set()
        earlier = EarlierAliases()
        for index, source in enumerate(sources):  # a second forward would read them all
            is_weight = isinstance(source, nn.Parameter)
            if index not in own and (original := earlier.original(source, is_weight)):
                self._originals[index] = original
        writes.listen(self, reads.statistics)

    def close(self) -> None:
        writes.stop_listening(self)

    def _in_storage(self, key: int) -> list[int]:
        if self._places is None:
            self._places = {}
            for index, each in enumerate(self._keys):
                if index not in self._own:
                    self._places.setdefault(each, []).append(index)
        return self._places.get(key, [])

    def _original(self, index: int) -> Original:
        if index not in self._originals:
            self._originals[index] = Original(self._sources[index].detach())
        return self._originals[index]

    def originals(self, tensor: Tensor) -> Iterator[Original]:
        key = _torch.storage_id(tensor)
        yield from map(self._original, self._in_storage(key))
        if (index := self._output_keys.get(key)) is not None:
            if index not in self._outputs:
                self._outputs[index] = Original(whole_storage(tensor))
            yield self._outputs[index]

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        if self._indices is None:
            self._indices = {id(each): index for index, each in enumerate(self._sources)}
        index = self._indices.get(id(tensor))
        if not (index is None or index in self._own or writes.is_same_place(tensor, data)):
            self._original(index)
            self._assigned.add(index)

    def after_step(self, storage_ids: Set[int]) -> None:
        self._stepped.update(index for key in storage_ids for index in self._in_storage(key))

    def of_sources(self, wanted: Set[int]) -> dict[int, Edit]:
        """Raises for one that autograd can see, as eager does if it has saved the tensor."""
        self._check_versions(wanted)
        # A swap with other weights and back, or a trip to another device, leaves what forward read.
        self._assigned = {
            index
            for index in self._assigned
            if self._originals[index].is_edited()
            or not writes.have_same_bits(self._originals[index].tensor, self._sources[index])
        }
        found = {}
        for index, original in self._originals.items():
            if index in wanted and original.is_edited():
                found[index] = Edit(original.copy, original.tensor, index in self._assigned)
            elif index in wanted and index in self._assigned:
                found[index] = Edit(original.tensor, None, True)
        return found

    def touched(self, wanted: Set[int]) -> set[int]:
        """Those that have been edited, as far as that shows without a look at their values."""
        self._check_versions(wanted)
        moved = (index for index, each in self._originals.items() if each.has_moved_alias())
        return self._assigned.union(moved).intersection(wanted)

    def _check_versions(self, wanted: Set[int]) -> None:
        now = _torch.versions(self._sources)
        if now != self._versions or self._stepped:
            pairs = enumerate(zip(now, self._versions, strict=True))
            for index in self._stepped.union(i for i, (new, old) in pairs if new != old):
                if index in wanted and index not in self._own:
                    raise edited_error(described(self._sources[index]))

    def of_outputs(self) -> dict[int, Edit]:
        edited = ((index, each) for index, each in self._outputs.items() if each.is_edited())
        return {index: Edit(each.copy, each.tensor, False) for index, each in edited}


def described(source: Tensor) -> str:
    return f"a weight, buffer or input of shape {list(source.shape)}"
