"""Keep track of which value each storage holds, whoever writes it.

A kernel that is called through a pointer writes where no dispatch mode sees. So each storage that
the tape makes is *armed*: marked copy-on-write, with nothing to share it with. Taking a writable
pointer to it, from Python or from C++, removes the mark and copies nothing. A storage that has lost
its mark is *exposed*: it is kept as it is, and no rerun reads it.
"""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from .. import _torch
from ..ir import Call
from ..notices import Warner
from ..offload.copies import bytes_of
from ..tracing import writes
from ..tracing.cleanup import Cleanup
from ..tracing.tensors import witness_of
from ..tracing.writes import EarlierAliases, Original
from .enforcer import Enforcer
from .keys import geometry_of, is_ordinary
from .ledger import Block
from .record import unseen
from .scopes import ModulePosition
from .step import LiveStep
from .traits import Traits
from .values import Cell, Value

_SMALL_SOURCE_BYTES = 4096
_LEAST_TABLE_BYTES = 2**24
_GATHERS = {"index", "index_select", "gather", "take", "embedding"}
_GATHERS |= {"_embedding_bag", "_embedding_bag_forward_only"}


class Contents:
    """Knows which value each storage of a tape holds, and saves a value before it is written."""

    def __init__(self, cards: set[torch.device], warner: Warner) -> None:
        self.step = LiveStep(0, (), None)
        self._older: list[weakref.ref[Value]] = []  # those of earlier steps
        self._armed: list[Block] = []
        self._in_reach: dict[Block, UntypedStorage | None] = {}  # saved, and still the user's too
        values = weakref.WeakMethod(self.values)  # a cycle would wait for the garbage collector
        self.enforcer = Enforcer(cards, lambda: (values() or tuple)(), warner)
        self.ledger = self.enforcer.ledger
        self._sources: dict[int, list[weakref.ref[Value]]] = {}  # by the key of the storage
        self._earlier, self.has_read_weights = EarlierAliases(), False

    @property
    def count(self) -> int:
        return self.step.base + len(self.step.values)

    def values(self) -> Iterator[Value]:
        return filter(None, (each() for each in (*self._older, *self.step.values)))

    def begin(self, step: LiveStep) -> None:
        self._older, self.step = list(map(weakref.ref, self.values())), step
        alive = (
            (key, [*filter(weakref.ref.__call__, refs)]) for key, refs in self._sources.items()
        )
        self._sources, self._earlier = {key: refs for key, refs in alive if refs}, EarlierAliases()

    def turn_aside(self, aside: LiveStep) -> None:
        """Number new values for another step, until `turn_back`."""
        self._older, self.step = [*self._older, *self.step.values], aside

    def turn_back(self, step: LiveStep) -> None:
        if (aside := self.step) is not step:
            self.seal()
            self.release()
            del self._older[len(self._older) - len(step.values) :]
            step.values += aside.values
            self.step = step

    def sources(self) -> list[Value]:
        return [value for key in self._sources for value in self.sources_in(key)]

    def sources_in(self, key: int) -> list[Value]:
        """The sources that are in this storage. Unlike their cells, they last through backward."""
        found = (each() for each in self._sources.get(key, ()))
        return [each for each in found if each and each.block and each.block.key == key]

    def _new_source(self, block: Block, size: int) -> Value:
        value = Value(-1, block, size)
        self._sources.setdefault(block.key, []).append(weakref.ref(value))
        return value

    def cell_of(self, tensor: Tensor) -> Cell:
        block = self.ledger.blocks.get(_torch.storage_id(tensor))
        if block is None:
            block = self.ledger.enter(tensor.untyped_storage(), counts=False)
        cell: Cell | None = block.cell
        if cell is None:
            size = tensor.untyped_storage().nbytes()
            block.cell = cell = Cell(self._new_source(block, size))
            if _torch.is_weight(tensor):
                self.has_read_weights = True
                cell.value.original = self._earlier.original(tensor, True, bytes_of)
                cell.is_shared = cell.value.original is not None
            elif size <= _SMALL_SOURCE_BYTES:
                cell.is_small = True
            elif tensor.untyped_storage().resizable():
                cell.value.original = self._earlier.original(tensor, False, bytes_of)
            elif tensor.is_cpu and not writes.is_slice_of_data_set(tensor):
                cell.is_foreign = True
            else:
                cell.is_exposed = True
            return cell
        value = cell.value
        if (
            value.producer is None
            and value.number >= 0
            and not value.saves
            and _torch.is_weight(tensor)
        ):
            self._make_source(cell)  # FSDP has gathered it
        elif value.is_armed:
            if not _torch.is_copy_on_write(tensor):
                self.found_written(cell, block)
        elif value.block is not block or value.is_edited():
            self.found_written(cell, block, exposes=False)
        elif value.original is not None and (value.readers or value.original.checksum is None):
            self.settle(value)
        return cell

    def originals(self, tensors: list[Tensor]) -> dict[int, Original]:
        """By storage, for those of the weights among them that could already be written unseen."""
        shared = _torch.sharing_storage(tensors)
        weights = (each for each in shared if isinstance(each, Parameter) and is_ordinary(each))
        found = ((each, self._earlier.original(each, True, bytes_of)) for each in weights)
        return {_torch.storage_id(each): original for each, original in found if original}

    def snapshot(self, cell: Cell, traits: Traits, tensors: list[Tensor]) -> None:
        """See that a rerun can read a foreign storage as this call is about to. It is copied only
        once, so one that forward has refilled is exposed from then on."""
        if cell.is_exposed or (storage := cell.value.find()) is None:
            return
        if cell.snapshot is None:
            if storage.nbytes() > _LEAST_TABLE_BYTES and traits.name.split(".")[1] in _GATHERS:
                cell.is_exposed = True  # a data set or a table, of which this call reads a few rows
                return
            copy = writes.copy_of(bytes_of(storage)).untyped_storage()
            cell.snapshot = Value(-1, None, copy.nbytes())
            cell.snapshot.move_to(self.ledger.enter(copy, counts=False))
            return
        assert cell.snapshot.storage is not None
        read = [each for each in tensors if _torch.storage_id(each) == _torch.key_of(storage)]
        for each in [bytes_of(storage)] if "as_strided" in traits.name else read:
            if not writes.have_same_bits(each, geometry_of(each).on(cell.snapshot.storage)):
                cell.is_exposed = True
                self.step.note(True)

    def settle(self, value: Value) -> bool:
        """Allow for a write through `.data` or NumPy, if there has been one. False means that
        something which has been dropped can no longer be made again."""
        original, block, is_whole = value.original, value.block, True
        if original is None or block is None or not original.is_edited():
            return True
        value.original = None
        if value.producer is not None:
            value.leave()
        elif original.copy is not None:
            value.move_to(self.ledger.enter(original.copy.untyped_storage(), counts=False))
        elif not (is_whole := value.free_dependents()):
            value.version = -1
        if block.cell is not None and block.cell.value is value:
            self.found_written(block.cell, block, exposes=False)
        return is_whole

    def new_value(self, block: Block, size: int, position: ModulePosition) -> Value:
        value = Value(self.count, block, size)
        self.step.add(value, position)
        self.enforcer.now = value.number
        return value

    def arm(self, cell: Cell, tensor: Tensor) -> None:
        value = cell.value
        if value.size and not (cell.is_exposed or cell.is_entrusted):
            assert value.block is not None
            try:
                _torch.lazy_clone(tensor)
            except RuntimeError:  # the memory is not that of torch's allocator
                cell.is_exposed = True
                return
            value.is_armed = True
            self._armed.append(value.block)

    def entrust(self, tensor: Tensor, cleanup: Cleanup) -> None:
        """Until `cleanup` runs, a pointer to it is taken for reading. So it is not armed."""
        cell = self.cell_of(tensor)
        value = cell.value
        if value.number < 0 or cell.is_entrusted:
            return

        def take_back(was_armed: bool) -> None:
            cell.is_entrusted = False
            with _torch.modes_off(), _torch.function_modes_off():
                if was_armed and cell.value is value and not (value.is_armed or value.is_edited()):
                    self.arm(cell, tensor)
                    if value.producer is None and next(value.live_readers(), None):
                        value.back_up()

        cleanup.add(take_back, value.is_armed)
        cell.is_entrusted = True
        value.disarm()
        value.witness, value.version = witness_of(tensor), _torch.version(tensor)

    def disown(self, value: Value) -> None:
        """It was made inside a block, and is no longer the tape's. Its storage is still counted."""
        if (block := value.block) is not None and block() is not None:
            self._in_reach.pop(block, None)
            block.cell = None
        value.disarm()
        value.leave()
        value.producer = None

    def watch_until_let_go(self, value: Value) -> None:
        """Autograd would see a pointer's write to what it has saved, though no operator may follow.
        So the storage is held until the user has let go of it and its mark has been read."""
        if value.is_armed and value.block is not None:
            self._in_reach[value.block] = value.block()

    def check_those_let_go(self) -> None:
        """This comes before each operator takes memory, so holding them has cost none."""
        for block, storage in list(self._in_reach.items()):
            if storage is not None and not _torch.is_viewed(storage):
                is_armed = (cell := block.cell) is not None and cell.value.is_armed
                if cell and is_armed and not _torch.is_copy_on_write(bytes_of(storage)):
                    self.found_written(cell, block)
                del self._in_reach[block]

    def copy_backups(self, cells: list[Cell]) -> list[Cell]:
        """An operator that we do not know may take a pointer to these, and may write. On a card
        torch would then copy on the default stream, which is a race, and with no room made. So the
        copies are made now. Gives the cells for `settle_backups`, after the call."""
        backed = list(dict.fromkeys(each for each in cells if each.value.backup is not None))
        for cell in backed:
            value, storage = cell.value, cell.value.find()
            assert storage is not None
            self.enforcer.make_room(self.ledger.size(value.size, storage.device))
            value.backup = bytes_of(storage).clone()
            self.ledger.enter(value.backup.untyped_storage())
        return backed

    def settle_backups(self, cells: list[Cell]) -> None:
        for cell in cells:
            value, storage = cell.value, cell.value.find()
            assert storage is not None and value.block is not None
            if _torch.is_copy_on_write(bytes_of(storage)):
                value.backup = None
                value.back_up()
            else:
                self.found_written(cell, value.block)

    def vacate(self, value: Value) -> None:
        """Its storage is about to be written. Copy the value if a rerun could not do without."""
        storage = value.find()
        value.disarm()
        self.enforcer.offloading.before_write(value, self.step.to_store)
        is_planned = self.step.follows and value.is_kept
        if value.producer is not None:
            is_needed = is_planned
        else:
            is_needed = bool(value.readers) and not value.free_dependents(value.size - 1)
            is_needed = is_needed and next(value.followers(), None) is not None
        if (is_needed or value.fixed) and storage is not None:
            self.copy(value, storage)
        else:
            value.leave()

    def copy(self, value: Value, storage: UntypedStorage) -> None:
        self.enforcer.make_room(self.ledger.size(storage.nbytes(), storage.device))
        copy = bytes_of(storage).clone().untyped_storage()
        value.move_to(block := self.ledger.enter(copy))
        if value.number < self.step.base:
            self.appear(block)

    def appear(self, block: Block, tensor: Tensor | None = None) -> None:
        if self.step.record is not None:
            self.step.record.appear(block, tensor)

    def succeed(self, cell: Cell, block: Block, position: ModulePosition) -> Value:
        """The value that a write has left in the storage of `cell`."""
        old, storage = cell.value, block()
        assert storage is not None
        size = storage.nbytes()
        if size != old.size:
            self.ledger.recount(block, self.ledger.size(size, storage.device))
        if old.number < 0:
            cell.value = self._new_source(block, size)
            if cell.is_shared:
                cell.value.original = self._earlier.original(bytes_of(storage), True)
            if size != old.size:
                self.appear(block)
            return cell.value
        cell.value = new = self.new_value(block, size, position)
        new.saves, old.saves = old.saves - old.fixed, old.fixed
        return new

    def found_written(self, cell: Cell, block: Block, exposes: bool = True) -> None:
        old = cell.value
        if old.backup is not None:
            copy = old.backup.untyped_storage()
            old.move_to(self.ledger.block_of(copy))
            copy.data_ptr()
            self.enforcer.notice(self.ledger.held_bytes, "a tensor was copied for a raw pointer")
        elif old.producer is not None or old.is_armed:
            old.leave()
        self.step.note(exposes)
        cell.is_exposed |= exposes
        new = self.succeed(cell, block, None)
        if new.saves:
            new.storage = block()
        if self.step.record is not None and new.number >= 0:
            call = Call(unseen, ())
            self.step.record.call(call, False, None, None, [(old, new, None)])

    def _make_source(self, cell: Cell) -> None:
        old = cell.value
        old.disarm()
        if self.step.record is not None:
            self.step.record.disown(old)
        old.storage, old.number = None, -1

    def keep(self, value: Value, is_marked: bool = False) -> None:
        """It is not to be made again."""
        if value.producer is not None:
            value.become_leaf()
        if self.step.record is not None:
            self.step.record.keep(value, is_marked)

    def before_resize(self, storage: UntypedStorage, nbytes: int, is_fsdps: bool) -> None:
        block = self.ledger.block_of(storage, counts=False)
        if is_fsdps and block.cell is None and not self.enforcer.in_backward:
            block.cell = Cell(Value(-1, block, nbytes))
        if (cell := block.cell) is not None:
            if is_fsdps and cell.value.producer is None and not cell.value.saves:
                self._make_source(cell)
                self._sources.pop(block.key, None)  # backward refills it with the same weights
                cell.is_lent, cell.value.size = True, max(cell.value.size, nbytes)
                if not nbytes:
                    self._cut_off(cell.value)
            elif not cell.is_exposed:
                self.vacate(cell.value)
                self.found_written(cell, block)
        self.enforcer.make_room(self.ledger.size(nbytes, storage.device))

    def after_resize(self, storage: UntypedStorage) -> None:
        block = self.ledger.block_of(storage, counts=False)
        if block.cell is not None and block.cell.is_exposed:
            block.cell.value.size = max(block.cell.value.size, storage.nbytes())
        self.ledger.recount(block, self.ledger.size(storage.nbytes(), storage.device))
        self.appear(block)

    def _cut_off(self, weight: Value) -> None:
        """FSDP gathers a unit's weights again only for that unit's backward. What the user still
        holds of the unit's results may be needed before that, and so is kept."""
        pending, seen = [weight], set()
        while pending:
            for each in list(pending.pop().followers()):
                if each not in seen:
                    seen.add(each)
                    if (storage := each.find()) is not None and _torch.is_viewed(storage):
                        self.keep(each)
                    else:
                        pending.append(each)

    def seal(self) -> None:
        """Forward is over for now. What the user still holds is watched by its version."""
        armed, self._armed = self._armed, []
        with _torch.modes_off(), _torch.function_modes_off(), _torch.transforms_off():
            for block in armed:
                cell, storage = block.cell, block()
                if cell is None or storage is None or not (value := cell.value).is_armed:
                    continue
                if not _torch.is_copy_on_write(bytes_of(storage)):
                    self.found_written(cell, block)
                    continue
                value.disarm()
                if value.witness is not None and _torch.is_viewed(storage):
                    value.version = _torch.version(value.witness)
                else:
                    value.witness = None
        self._in_reach.clear()
        self.enforcer.offloading.store_released(self.step.to_store)
        self.enforcer.offloading.finish_stores()

    def release(self) -> None:
        """From now on a value lives only as long as autograd needs it."""
        for block in list(self.ledger.blocks.values()):
            block.cell = None
