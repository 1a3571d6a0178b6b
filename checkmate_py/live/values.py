"""What the tape holds: values, the operations that made them, and the storages they are in.

All strong references lead from a value to those that it was made from. So Python frees a value,
and whatever it holds, as soon as autograd has let go of the last one that depends on it.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from ..ir import switches
from ..ir.draws import Draw
from ..offload.copies import bytes_of
from ..tracing.writes import Original
from .demands import Demand
from .ledger import Block
from .thinning import Thinning
from .traits import Traits


class Value:
    """One version of a storage.

    A *source* existed before the step, or is a weight. A *leaf* cannot be made again.

    Attributes:
        number: Its place among the values that the tape has made, and -1 for a source.
        block: Where it can be found for as long as anyone holds that storage.
        storage: Our own hold on it.
        producer: How to make it again, and None for a leaf.
        readers: The operations that would read it.
        saves: How many references to it autograd holds.
        fixed: How many of those mean this very value, and do not follow edits of its storage.
        locks: How many reruns that are under way will read it.
        is_kept: The plan holds it when forward ends. If it `is_spare`, a similar plan does not.
        witness: An empty tensor that shares its version counter, which should stay at `version`.
        is_armed: Its storage is marked copy-on-write, and will lose the mark to a raw pointer.
        is_bundle: It stands for all that a block has saved.
        thinning: For a layer's bundle, how a part of it can be dropped.
        backup: For a leaf that is armed, the other side of that copy.
        original: Tells of writes through `.data` or NumPy, once those have become possible.
    """

    __slots__ = (
        "__weakref__", "backup", "block", "fixed", "is_armed", "is_bundle", "is_kept", "is_spare",
        "locks", "number", "original", "producer", "readers", "saves", "size", "storage",
        "thinning", "version", "witness",
    )  # fmt: skip

    def __init__(self, number: int, block: Block | None, size: int) -> None:
        self.number, self.size = number, size
        self.block: Block | None = block
        self.storage: UntypedStorage | None = None
        self.producer: Operation | None = None
        self.readers: list[weakref.ref[Operation]] = []
        self.witness: Tensor | None = None
        self.backup: Tensor | None = None
        self.original: Original | None = None
        self.thinning: Thinning | None = None
        self.saves = self.fixed = self.locks = self.version = 0
        self.is_kept = self.is_spare = self.is_armed = self.is_bundle = False

    def find(self) -> UntypedStorage | None:
        return self.block() if self.block is not None else None

    def is_edited(self) -> bool:
        """Whether it has been edited in place, out of the tape's sight."""
        if self.witness is None or self.is_armed:
            return False
        return _torch.version(self.witness) != self.version

    def live_readers(self) -> Iterator[Operation]:
        return filter(None, (each() for each in self.readers))

    def followers(self) -> Iterator[Value]:
        """The values that would be made from it."""
        for operation in self.live_readers():
            for _, each in operation.made:
                if (value := each()) is not None and value.producer is operation:
                    yield value

    def leave(self) -> None:
        """Its storage no longer holds it."""
        self.block = self.storage = self.witness = self.backup = self.original = None
        self.is_armed = False

    def move_to(self, block: Block) -> None:
        """Hold it in a storage of our own from now on."""
        old = self.find()
        self.leave()
        self.block, self.storage = block, block()
        if old is not None:
            self.unpin(old)

    def unpin(self, storage: UntypedStorage) -> None:
        """Its readers no longer need this storage to stay."""
        for operation in self.live_readers():
            operation.pins = [each for each in operation.pins if each is not storage]

    def become_leaf(self) -> None:
        self.producer, storage = None, self.find()
        self.storage = storage if self.saves else None
        for operation in self.live_readers():
            operation.pins.append(storage)
            self.back_up()

    def back_up(self) -> None:
        """Have torch copy it before a raw pointer can write it."""
        if self.is_armed and self.backup is None and (storage := self.find()) is not None:
            self.backup = _torch.lazy_clone(bytes_of(storage))

    def disarm(self) -> None:
        self.backup = None
        if self.is_armed and (storage := self.find()) is not None:
            storage.data_ptr()  # with no other side left, this copies nothing
        self.is_armed = False

    def let_go(self) -> None:
        if self.producer is not None or (not self.saves and self.free_dependents()):
            self.storage = None

    def free_dependents(self, most_bytes: float = math.inf) -> bool:
        """Make leaves of the values that depend on it, if none that is needed has been dropped."""
        missing, present = self.dependents()
        if any(each.saves for each in missing) or sum(v.size for v in present) > most_bytes:
            return False
        for each in missing:
            each.producer = None
        for each in present:
            each.become_leaf()
        return True

    def dependents(self) -> tuple[list[Value], list[Value]]:
        """The missing values that need it, and the first ones beyond those that are present."""
        missing: list[Value] = []
        present: list[Value] = []
        pending, seen = [self], set()
        while pending:
            for each in pending.pop().followers():
                if each not in seen:
                    seen.add(each)
                    if each.find() is None:
                        missing.append(each)
                        pending.append(each)
                    else:
                        present.append(each)
        return missing, present


class Cell:
    """A storage, whatever is in it now. Like autograd's own, a saved reference follows edits.

    Attributes:
        is_exposed: Code that the tape cannot see may write it at any time.
        is_entrusted: A checkpoint that is running has it as an input, and so only reads it.
        is_lent: FSDP frees it and fills it again with the same weights.
        is_small: It is a source that costs less to copy for each reader than to watch.
        is_shared: It is a weight that NumPy or an earlier alias may write.
        is_foreign: It is an input that NumPy or another process may refill at any time.
        snapshot: For such a one, the copy that reruns read in its place.
    """

    __slots__ = (
        "is_entrusted", "is_exposed", "is_foreign", "is_lent", "is_shared", "is_small", "snapshot",
        "value",
    )  # fmt: skip

    def __init__(self, value: Value) -> None:
        self.value = value
        self.snapshot: Value | None = None
        self.is_exposed = self.is_foreign = self.is_lent = self.is_shared = self.is_small = False
        self.is_entrusted = False


class Setting(NamedTuple):
    """All but its arguments that an operator's result depends on."""

    switches: tuple[Any, ...]
    default_dtype: torch.dtype
    modes: tuple[Any, ...]

    @classmethod
    def now(cls, modes: tuple[Any, ...] = ()) -> Setting:
        return cls(switches.read(), torch.get_default_dtype(), modes)


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Operation:
    """One call of an operator, as it can be repeated.

    Attributes:
        made: Each value that it made, with its place in the result or the value that it replaced.
        operands: The value of each tensor among its arguments, and None for scratch space.
        pins: The storages of the leaves and the sources that it reads.
        only_in_turn: It may be rerun only when its own backward asks.
        is_block: A rerun makes room for itself, and gives only those results that are wanted.
    """

    traits: Traits
    setting: Setting
    args: Any
    kwargs: dict[str, Any]
    has_grad: bool
    draw: Draw | None = None
    inputs: list[Value] = field(default_factory=list)
    operands: list[Value | None] = field(default_factory=list)
    made: list[tuple[tuple[int, ...] | Value, weakref.ref[Value]]] = field(default_factory=list)
    pins: list[Any] = field(default_factory=list)
    only_in_turn: bool = False
    is_block: bool = False
    number: int = field(init=False)  # these two are known once it has run
    demand: Demand = field(init=False)


class OnlyRead:
    """Keeps torch from copying the values that a call is about to read, and is known not to write.

    Some of torch's kernels, such as fused attention, take a writable pointer all the same. With a
    backup in place, torch would copy the storage, with no room made and on the default stream. So
    the backups are let go of until `end`, which also puts back the marks.
    """

    __slots__ = ("_armed",)

    def __init__(self, tensors: Iterable[tuple[Value, Tensor]]) -> None:
        """Each value comes with a tensor on its storage, which has the mark if it is armed."""
        self._armed = [(v, tensor, v.backup is not None) for v, tensor in tensors if v.is_armed]
        for value, _, _ in self._armed:
            value.backup = None

    def end(self) -> None:
        with _torch.modes_off():
            for value, tensor, had_backup in self._armed:
                if value.is_armed and not _torch.is_copy_on_write(tensor):
                    _torch.lazy_clone(tensor)
                if had_backup:
                    value.back_up()
