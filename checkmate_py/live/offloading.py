"""Let a live step's values wait in host memory.

A value is offloaded by giving it a producer that fetches it. From then on it is dropped and made
again like any other. It is stored only once no tensor refers to its storage, or just before an
operator overwrites it, so nothing of the user's can write it on the way.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from ..ir.descriptions import Description
from ..offload import copies
from ..offload.setting import Offload
from .demands import Demand
from .ledger import Ledger
from .traits import Traits
from .values import Operation, Setting, Value

PlannedStores = dict[int, tuple["weakref.ref[Value]", bool]]
"""By number, the values that a plan stores, and whether it also keeps each."""


class _Fetch:
    """What an offloaded value's producer calls. `early` is a copy that has been started for it."""

    def __init__(self, stored: copies.Stored, nbytes: int, copy_ns: int) -> None:
        device = stored.layout.device
        self.stored, self.nbytes = stored, nbytes
        self.demand = Demand(device, nbytes, 0, copy_ns, True, copy_ns)
        self.early: copies.Copy | None = None

    def __call__(self) -> Tensor:
        with _unseen():
            return (self.take_early() or copies.fetch(self.stored)).finish()

    def take_early(self) -> copies.Copy | None:
        early, self.early, self.demand.output_bytes = self.early, None, self.nbytes
        return early


class Offloading:
    """Moves one tape's values to host memory and back.

    Attributes:
        offload: None where nothing may be offloaded.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.offload: Offload | None = None
        self._device: torch.device | None = None
        self._stores: deque[copies.Copy] = deque()
        self._fetches: weakref.WeakSet[_Fetch] = weakref.WeakSet()

    def store_released(self, to_store: PlannedStores) -> None:
        """Start to store those that the user has let go of."""
        for number, (known, _) in list(to_store.items()):
            if (value := known()) is None or (storage := value.find()) is None:
                del to_store[number]
            elif not _torch.is_viewed(storage):
                self._store_planned(value, to_store)

    def before_write(self, value: Value, to_store: PlannedStores) -> None:
        """If it is to be stored, or is being stored, that must end first."""
        if value.number in to_store:
            self._store_planned(value, to_store)
        if self._stores and _fetch_of(value):
            self.finish_stores()

    def _store_planned(self, value: Value, to_store: PlannedStores) -> None:
        _, stays = to_store.pop(value.number)
        if self._store(value) and not stays:
            value.is_kept, value.is_spare, value.storage = False, True, None

    def spill(self, value: Value, rerun_ns: float) -> None:
        """It is about to be dropped with no plan. Offload it, if that is the quicker way back."""
        storage = value.find()
        if self.offload is not None and storage is not None and not _fetch_of(value):
            link = self.offload.estimated_link(storage.device)
            if rerun_ns > 2 * link.copy_ns(value.size, storage.device) and self._store(value):
                self.finish_stores()

    def free_some(self, values: Iterable[Value]) -> bool:
        """The last resort: give up a fetch that is early, or offload what cannot be made again."""
        for fetch in list(self._fetches):
            if fetch.take_early() is not None:
                return True
        leaves = filter(_is_idle_leaf, values) if self.offload is not None else ()
        for value in sorted(leaves, key=lambda each: -each.size):
            if self._store(value):
                value.storage = None
                self.finish_stores()
                return True
        return False

    def finish_store(self) -> bool:
        """Wait for the oldest store, if any is under way."""
        if not self._stores:
            return False
        with _unseen():
            self._stores[0].finish()
        self._stores.popleft()
        return True

    def finish_stores(self) -> None:
        while self.finish_store():
            pass

    def prefetch(self, value: Value, make_room: Callable[[int], None]) -> None:
        fetch = _fetch_of(value)
        if fetch is not None and fetch.early is None and value.find() is None:
            make_room(fetch.nbytes)
            with _unseen():
                fetch.early = early = copies.fetch(fetch.stored)
                assert early.flat is not None
                self._ledger.enter(early.flat.untyped_storage())
            fetch.demand.output_bytes = 0
            self._fetches.add(fetch)

    def give_up_fetches(self) -> None:
        for fetch in list(self._fetches):
            fetch.take_early()
        self._fetches.clear()

    def _store(self, value: Value) -> bool:
        storage, block = value.find(), value.block
        if self.offload is None or storage is None or block is None or not block.nbytes:
            return False
        self._device = device = self._device or storage.device
        if device != storage.device or storage.nbytes() != value.size or _fetch_of(value):
            return False
        with _unseen():
            pool = self.offload.pool(device)
            if _was_written(value, storage) or not pool.has_room(value.size):
                return False
            value.disarm()
            copy = copies.store_bytes(copies.bytes_of(storage), pool)
        self._stores.append(copy)
        copy_ns = self.offload.estimated_link(device).copy_ns(value.size, device)
        value.producer = _fetching(value, _Fetch(copy.stored, block.nbytes, copy_ns))
        value.storage, value.witness = storage, None
        value.unpin(storage)
        return True


def _fetching(value: Value, fetch: _Fetch) -> Operation:
    operation = Operation(Traits(copies.fetch, fetch, Description()), Setting.now(), [], {}, False)
    operation.demand, operation.number = fetch.demand, value.number + 1
    operation.made.append(((), weakref.ref(value)))
    return operation


def _fetch_of(value: Value) -> _Fetch | None:
    call = value.producer and value.producer.traits.call
    return call if isinstance(call, _Fetch) else None


def _is_idle_leaf(value: Value) -> bool:
    storage = value.find() if value.producer is None and value.number >= 0 else None
    return storage is not None and not value.locks and not _torch.is_viewed(storage)


def _was_written(value: Value, storage: UntypedStorage) -> bool:
    """Out of the tape's sight, so that the storage no longer holds this value."""
    return value.is_edited() or (
        value.is_armed and not _torch.is_copy_on_write(copies.bytes_of(storage))
    )


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with _torch.modes_off(), _torch.function_modes_off(), _torch.transforms_off():
        yield
