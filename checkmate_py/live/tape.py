"""Note each operator of forward so that it can be run again, and count those of backward."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..costs import store
from ..deferred.calls import DeferredCall
from ..deferred.operands import Held
from ..ir import Call, autocasting, operators, streams, switches, tensors_in
from ..ir.draws import Draw
from ..notices import Warner
from ..offload.copies import bytes_of
from ..tracing.tensors import witness_of
from . import demands, devices
from .contents import Contents
from .keys import Arguments, is_ordinary, plain
from .ledger import Block
from .profiles import Profiles
from .roll import Roll
from .scopes import Names, Scopes
from .sparse import is_sparse
from .step import LiveStep
from .survey import Survey
from .traits import Traits
from .values import Cell, OnlyRead, Operation, Setting, Value

_LIFT = torch.ops.aten.lift_fresh.default
_CLAMP = torch.ops.aten.hardtanh_.default
_NONE: dict[Cell, Tensor] = {}
_NUMBER_BYTES = 16  # autograd saves one of Python's numbers as a tensor, and tells no hook
_RESIZING = ("resize_", "resize_as_")

_Made = list[tuple[Any, Value, Tensor | None]]


class Token:
    """Stands for one forward. Whatever autograd saves in it holds this."""


class Tape:
    """One thread's steps under one limit, for as long as autograd holds anything of them.

    Attributes:
        enter: Gives a context in which its limit is in force.
        deferred: The calls that the running forward has put off, where it `may_defer`.
        saves: How many references autograd holds.
        saves_only_meta: Autograd has saved nothing but meta tensors.
        spans: The numbers of the autograd nodes that were made under it.
        new_data: What was assigned to the `.data` of saved tensors, by their identity.
        watchers: How many running backwards know of it.
        survey: That of the call that is running, if it may become a block.
        roll: That of the block whose own Python is running off the tape.
        frames: The calls of blocks that autograd holds, and the stretches that are measured.
        passage: While a backward passes through those, what to call as each node begins.
        resume_watching: While that backward watches only some nodes, what has it watch this one,
            and those behind it that have the given numbers.
    """

    def __init__(
        self,
        names: Names,
        cards: set[torch.device],
        warner: Warner,
        profiles: Profiles,
        on_empty: Callable[["Tape"], None],
        enter: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self.enter, self.deferred = enter, weakref.WeakSet[DeferredCall]()
        self.may_defer = True
        self.contents = Contents(cards, warner)
        self.enforcer, self.ledger = self.contents.enforcer, self.contents.ledger
        profiles.enforcers.add(self.enforcer)
        self.scopes, self.on_empty = Scopes(names), on_empty
        self.saves = self.watchers = 0
        self.forward_token = Token()
        self.last_saved: Callable[[], Any] = lambda: None
        self.new_data: dict[int, list[Any]] = {}
        self.spans: list[range] = []
        self.lock = threading.RLock()  # each device has a thread of its own in backward
        self.saves_only_meta, self.is_rerunning, self.profiles = True, False, profiles
        self.survey: Survey | None = None
        self.roll: Roll | None = None
        self.frames: weakref.WeakSet[Any] = weakref.WeakSet()
        self.passage: Callable[..., None] | None = None
        self.resume_watching: Callable[..., None] | None = None
        self.saved_parts: set[int] = set()  # of the sparse tensors saved for the coming call
        self.set_modes(())

    def set_modes(self, modes: tuple[Any, ...]) -> None:
        """These are the user's own modes, through which a rerun passes as its first run did."""
        self._modes = modes
        self.read_settings()

    def read_settings(self) -> None:
        self.setting = Setting.now(self._modes)
        self._setting_key = hash(repr(store.settings(on_gpu=True)))

    def spares_the_host(self) -> bool:
        """Whether the user's Python should leave the tape. Only a GPU's allocator can say what code
        that nobody watches has left behind."""
        return self.profiles.for_speed and self.ledger.on_card and not self.is_on_side_stream()

    def takes_layers(self) -> bool:
        """Whether a layer may run as a graph, of which we know all that it leaves behind."""
        profiles = self.profiles
        is_wanted = profiles.for_speed or profiles.prefers_inexact
        return is_wanted and profiles.for_graphs and not self.is_on_side_stream()

    def copy_for_deferred_calls(self, key: int) -> None:
        """The storage with this key is about to be written or freed."""
        for each in Held.in_storage(key):
            each.copy(self.copy_of)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """One that is counted, though no mode sees it made."""
        self.enforcer.make_room(self.ledger.size(tensor.nbytes, tensor.device))
        self.contents.appear(self.ledger.enter((copy := tensor.clone()).untyped_storage()))
        return copy

    def rerunnable_frames(self) -> list[Any]:
        return [each for each in self.frames if each.is_block and each.recipe is not None]

    def frames_reading(self, keys: Set[int]) -> list[Any]:
        """The blocks whose reruns read one of these storages by themselves."""
        frames = self.rerunnable_frames()
        return [each for each in frames if not keys.isdisjoint(each.recipe.reads.storage_ids)]

    def current_setting_key(self) -> int:
        now = switches.read(), torch.get_default_dtype()
        if now != self.setting[:2]:
            self.read_settings()
        return self._setting_key

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """For a block's rerun, whose memory is the plan's to choose and no fact of the step."""
        step = self.contents.step
        record, step.record = step.record, None
        try:
            yield
        finally:
            step.record = record

    @contextlib.contextmanager
    def rerunning(self) -> Iterator[None]:
        """Note a block's rerun as a forward is noted. In backward it is no part of the step."""
        contents, step, was_rerunning = self.contents, self.contents.step, self.is_rerunning
        aside = LiveStep(contents.count, (), None) if self.enforcer.in_backward else None
        try:
            self.is_rerunning = True
            if aside is not None:
                contents.turn_aside(aside)
            yield
        finally:
            self.is_rerunning = was_rerunning
            if aside is not None:
                contents.turn_back(step)

    def is_on_side_stream(self, on_card: bool = False) -> bool:
        """`on_card` is for a call that may be the step's first there."""
        if is_aside := (on_card or self.ledger.on_card) and self.enforcer.cards.is_on_side_stream():
            self.enforcer.offload_to(None)  # a copy would not know which stream to wait for
        return is_aside

    def forward(
        self,
        traits: Traits,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[..., tuple[Any, demands.Demand]] | None = None,
    ) -> Any:
        """`run` takes the place of `Enforcer.call`, for an operator that makes its own room."""
        contents, setting, is_pure = self.contents, self.setting, traits.known.is_pure
        step, record = contents.step, contents.step.record
        is_switched = traits.minds_switches and switches.read() != setting.switches
        if is_switched or torch.get_default_dtype() is not setting.default_dtype:
            self.read_settings()
        given = Arguments(traits, args, kwargs, self._setting_key)
        tensors, position = given.tensors, self.scopes.position(traits.name)
        with _torch.modes_off():
            contents.check_those_let_go()
            if traits.op is _LIFT:
                return self._lift(args[0])
            cells, base = list(map(contents.cell_of, tensors)), step.base
            origins = [n - base if (n := each.value.number) >= base else -1 for each in cells]
            step.note((given.key, *origins))
            inputs: list[Cell | None] = cells  # type: ignore[assignment]
            written = edited = self._written(traits, args, kwargs) if traits.may_write else _NONE
            if written and traits.known.without_statistics:
                statistics = id(args[3]), id(args[4])
                inputs = [
                    None if id(t) in statistics else c for c, t in zip(cells, tensors, strict=True)
                ]
                edited = _NONE
            is_planned = traits.repeats(args, kwargs, given.on_card) and not given.has_others
            if given.sparse:
                only_reads = not any(map(is_sparse, traits.written(args, kwargs)))
                is_planned = is_planned and only_reads and all(e.repeats for e in given.sparse)
                # A rerun would hold one that autograd does not, and forbid edits that eager allows.
                saved, self.saved_parts = self.saved_parts, set()
                is_planned = is_planned and all(e.parts <= saved for e in given.sparse)
            has_history = not (given.on_card and self.is_on_side_stream(on_card=True))
            for each in inputs:
                if each and each.is_foreign and is_planned and each not in edited:
                    contents.snapshot(each, traits, tensors)
                has_history = has_history and not (each and each.is_exposed)
            is_planned = has_history = is_planned and has_history
            for each in edited:
                has_history = has_history and each.value.producer is not None
                is_planned = is_planned and each.value.number >= 0
            if self.survey is not None:
                self.survey.before_operator(traits, args, given, cells, written)
            if record is not None:
                call = Call(traits.op, *record.refs(args, kwargs), scope=self.scopes.name)
                if not has_history:
                    is_planned = is_planned and all(record.may_rerun(c.value) for c in edited)
            operation = self._prepare(traits, given, inputs) if is_planned and has_history else None
            work = traits.call
            if operation is not None and traits.known.is_random:
                work = self._drawing(operation, args, kwargs)
            places = [(c, c.value.block, t.untyped_storage()) for c, t in written.items()]
            for cell, tensor in written.items():
                if Held.living:
                    self.copy_for_deferred_calls(_torch.storage_id(tensor))
                if cell.value.number < 0 and not traits.reshapes:
                    if self.profiles.before_write is not None:
                        self.profiles.before_write(tensor)
                    for frame in self.frames_reading({_torch.storage_id(tensor)}):
                        frame.recipe.reads.before_edit(tensor)
                contents.vacate(cell.value)
                if self.watchers and not (traits.is_asynchronous or traits.reshapes):
                    # This forward is inside a backward, whose reruns know it by an older value.
                    for older in contents.sources_in(_torch.storage_id(tensor)):
                        if not older.is_edited():
                            contents.vacate(older)
            backed = contents.copy_backups(cells) if given.on_card and not is_pure else []
            before = _undeclared_positions(traits, args, kwargs) if traits.is_promised else None
        values = (each.value for each in cells)
        read = OnlyRead(zip(values, tensors, strict=True) if is_pure else ())
        try:
            if step.to_store and not self.is_on_side_stream():
                self.enforcer.offloading.store_released(step.to_store)
            result, demand = (run or self.enforcer.call)(traits, given.key, work, args, kwargs)
        except BaseException:
            self._spoil(places)
            raise
        finally:
            read.end()
        with _torch.modes_off():
            if self.survey is not None:
                self.survey.demands.append(demand)
            if before is not None and _has_drawn(traits, args, kwargs, before):
                operation, is_planned = None, False
            if given.numbers and not self.ledger.on_card:
                self.ledger.take(_NUMBER_BYTES * given.numbers)
            made: _Made = []
            for cell, block, storage in places:
                assert block is not None
                old, new = cell.value, contents.succeed(cell, block, (position, len(made)))
                cell.is_exposed |= traits.is_asynchronous
                if new.size != old.size:
                    operation, is_planned = None, False
                if new.number >= 0:
                    contents.arm(cell, bytes_of(storage) if traits.reshapes else written[cell])
                    made.append((old, new, None))
            unrepeated = 0 if edited else len(made)
            loose = self._collect(result, position, made)
            if operation is not None and not loose:
                operation.demand, operation.number = demand, contents.count
                for origin, value, _ in made[unrepeated:]:
                    value.producer = operation
                    operation.made.append((origin, weakref.ref(value)))
            for _, value, _ in made:
                is_held = value.is_kept and value.producer is not None
                if is_held or (value.saves and step.holds(value)):
                    value.storage = value.find()
            if record is not None:
                record.call(call, is_planned, demand, position, made, loose)
                for _, value, _ in made[:unrepeated]:
                    record.keep(value)
            if backed:
                contents.settle_backups(backed)
            is_relu6 = traits.op is _CLAMP and args[1:] == (0, 6) and len(made) == 1
            is_tracked = is_relu6 and args[0].requires_grad and torch.is_grad_enabled()
            if is_tracked and (saved := self.last_saved()):
                saved.take_result(made[0][1].number - 1, args[0])
        return result

    def _lift(self, tensor: Tensor) -> Tensor:
        """`torch.tensor` or `from_numpy` has made it, before any mode is told."""
        if is_ordinary(tensor) and _torch.storage_id(tensor) not in self.ledger.blocks:
            storage = tensor.untyped_storage()
            self.contents.appear(self.ledger.enter(storage, counts=storage.resizable()))
            self.contents.cell_of(tensor)
            self.enforcer.notice(self.ledger.held_bytes, "torch.tensor takes memory unannounced")
        return tensor

    def _written(self, traits: Traits, args: Any, kwargs: Any) -> dict[Cell, Tensor]:
        """The storages that get a new value."""
        only_reshapes = traits.reshapes and traits.op.__name__.partition(".")[0] not in _RESIZING
        tensors = (each for each in map(plain, traits.written(args, kwargs)) if each is not None)
        cells = {self.contents.cell_of(each): each for each in tensors}
        return {
            cell: tensor
            for cell, tensor in cells.items()
            if not cell.is_lent and not (only_reshapes and cell.value.is_armed)
        }

    def _prepare(
        self, traits: Traits, given: Arguments, inputs: list[Cell | None]
    ) -> Operation | None:
        """How to repeat the call, unless the plan lets go of a leaf that it reads."""
        contents, step = self.contents, self.contents.step
        if step.follows:
            for cell in inputs:
                is_leaf = cell and (value := cell.value).producer is None
                if is_leaf and value.number >= step.base and not value.is_kept:
                    return None
        operation = Operation(
            traits, self.setting, given.args, given.kwargs, torch.is_grad_enabled()
        )
        for each in given.sparse:
            each.watch(self.enforcer.make_room)
        values: dict[Cell | None, Value | None] = {None: None}
        reader = weakref.ref(operation)
        for cell, tensor in zip(inputs, given.tensors, strict=True):
            if cell and cell not in values:
                value = cell.value
                if cell.is_small:
                    value = Value(-1, None, value.size)
                    contents.copy(value, tensor.untyped_storage())
                elif cell.snapshot is not None:
                    value = cell.snapshot
                else:
                    if value.witness is None:
                        value.witness, value.version = witness_of(tensor), _torch.version(tensor)
                    if value.number >= 0 and not value.is_armed:
                        contents.arm(cell, tensor)
                    if value.producer is None:
                        operation.pins.append(tensor.untyped_storage())
                        value.back_up()
                    value.readers.append(reader)
                values[cell] = value
                operation.inputs.append(value)
            operation.operands.append(values[cell])
        return operation

    def _drawing(self, operation: Operation, args: Any, kwargs: Any) -> Callable[..., Any]:
        op = operation.traits.op
        if not operators.is_random(op, args, kwargs):
            return operation.traits.call
        generator = operators.argument(op, args, kwargs, "generator")
        operation.draw = draw = Draw(generator or streams.default_for(args, kwargs))
        run = autocasting.bound(draw.run, operation.traits.autocast)
        return lambda *args, **kwargs: run(op, args, kwargs)

    def _spoil(self, places: list[tuple[Cell, Block | None, Any]]) -> None:
        """A write has failed part of the way, and the user's code may go on."""
        for cell, block, _ in places:
            assert block is not None
            with _torch.modes_off():
                self.contents.found_written(cell, block)

    def _collect(self, result: Any, position: Any, made: _Made) -> list[Block]:
        """Add the new values to `made`, and return the new storages that hold none."""
        contents, ledger = self.contents, self.ledger
        loose: list[Block] = []
        for path, tensor in [((), result)] if type(result) is Tensor else tensors_in(result):
            if not is_ordinary(tensor):
                devices.check(tensor)
                new = (
                    s
                    for s in _torch.storages_behind(tensor)
                    if _torch.key_of(s) not in ledger.blocks
                )
                loose += map(ledger.enter, new)
            elif _torch.storage_id(tensor) not in ledger.blocks:
                block = ledger.enter(storage := tensor.untyped_storage())
                value = contents.new_value(block, storage.nbytes(), (position, len(made)))
                block.cell = cell = Cell(value)
                contents.arm(cell, tensor)
                made.append((path, value, tensor))
        return loose

    def backward(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An operator of backward is only counted."""
        with self.lock:
            if self.passage is not None:
                self.passage()
            ledger, record = self.ledger, self.contents.step.record
            given = Arguments(traits, args, kwargs, self._setting_key)
            if record is not None:
                record.settle()
            sizes = {_torch.storage_id(t): t.untyped_storage().nbytes() for t in given.tensors}
            if traits.op is _LIFT:
                sizes.clear()
            result, demand = self.enforcer.call(traits, given.key, traits.call, args, kwargs)
            if record is not None:
                record.reach(self.enforcer.counted(demand.total_bytes, demand.device), demand)
            for _, tensor in [((), result)] if type(result) is Tensor else tensors_in(result):
                if is_plain := is_ordinary(tensor):
                    storages = [tensor.untyped_storage()]
                else:
                    with _torch.modes_off():
                        storages = _torch.storages_behind(tensor)
                for storage in storages:
                    key = _torch.key_of(storage)
                    if key in sizes or key in ledger.blocks:
                        if sizes.get(key, storage.nbytes()) != storage.nbytes():
                            self.contents.after_resize(storage)
                    elif (block := ledger.enter(storage)) and record is not None:
                        record.appear(block, tensor if is_plain else None)
            return result


def _undeclared_positions(traits: Traits, args: Any, kwargs: Any) -> list[Any]:
    """Where those shared generators stand whose draws a rerun of this call would not repeat."""
    if operators.is_random(traits.op, args, kwargs):
        return streams.positions()
    return streams.positions(streams.shared_generators())


def _has_drawn(traits: Traits, args: Any, kwargs: Any, before: list[Any]) -> bool:
    """Another thread's draw counts too, which only costs the chance to drop this one result."""
    if _undeclared_positions(traits, args, kwargs) == before:
        demands.drew_nothing.add(traits.op)
        return False
    demands.drew_nothing.discard(traits.op)
    return True
