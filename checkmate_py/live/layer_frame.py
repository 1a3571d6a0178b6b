"""One call of a layer's graph: what it has saved, and how that is made again."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from .. import _torch
from ..layers.calls import BoundLayer
from ..layers.tiers import Refill
from ..tracing.bundles import unbundled
from ..tracing.cleanup import Cleanup, with_cleanup
from . import saving
from .block_frame import BlockFrame
from .demands import Demand
from .dice import Dice
from .keys import Geometry, geometry_of
from .reads import Reads, edited_error
from .recipe import Kept, Operand, kept
from .tape import Tape
from .thinning import kernel_workspace
from .values import Value
from .watching import Watch


def unwatched(cleanup: Cleanup) -> None:
    cleanup.add(_torch.set_modes, modes := _torch.dispatch_modes())
    _torch.set_modes([each for each in modes if type(each) is not Watch])


def count(tape: Tape, tensors: Iterable[Tensor]) -> None:
    """A graph has made these. A GPU's allocator says so by itself."""
    if not tape.ledger.on_card:
        with _torch.function_modes_off():
            for each in tensors:
                tape.ledger.block_of(each.untyped_storage())


class LayerRecipe:
    """A layer's call as it can be repeated. `args` has an `Operand` for each input that the tape
    may drop, and `results` each value that it returned, by its place."""

    def __init__(
        self, tape: Tape, layer: BoundLayer, args: list[Any], dice: Dice, reads: Reads, like: Demand
    ) -> None:
        self._tape, self._layer, self._args, self._dice = weakref.ref(tape), layer, args, dice
        self.reads, self._like = reads, like
        self.bundle: Callable[[], Value | None] = lambda: None
        self.results: dict[int, weakref.ref[Value]] = {}

    def __call__(self, *operands: Tensor) -> dict[int, Tensor]:
        tape, layer, tiers = self._tape(), self._layer, self._layer.sized.tiers
        assert tape is not None
        inputs = [operands[each.place] if type(each) is Operand else each for each in self._args]
        if tiers.endings and (value := self.bundle()) and (storage := value.find()):
            left = list(unbundled(storage))
            return dict(
                enumerate(
                    self.refill(tiers.endings[tiers.counts.index(len(left))], inputs, left), 1
                )
            )
        values = filter(None, (each() for each in self.results.values()))
        is_wanted = any((each.saves or each.locks) and each.find() is None for each in values)
        tape.enforcer.make_room(self._like.total_bytes)
        run = partial(layer.repeat, inputs, is_wanted or self._dice.are_thrown)
        bundle, results = self._as_then(partial(self._dice.repeat, run))
        count(tape, unbundled(bundle.untyped_storage()))
        tape.ledger.read_allocator()
        return dict(enumerate([bundle, *results]))

    def refill(
        self, part: Refill, inputs: list[Any], given: list[Tensor], is_read_soon: bool = False
    ) -> list[Tensor]:
        """If the allocator `is_read_soon`, the room that was made is counted until then."""
        tape, layer = self._tape(), self._layer
        assert tape is not None
        needed_bytes = layer.sized.peak_bytes(part) + kernel_workspace(self._like)
        tape.enforcer.make_room(needed_bytes)
        made: list[Tensor] = self._as_then(partial(layer.refill, part, inputs, given))
        count(tape, made)
        if is_read_soon:
            tape.ledger.assume(needed_bytes)
        else:
            tape.ledger.read_allocator()
        return made

    def _as_then(self, work: Callable[[], Any]) -> Any:
        """Call it while the weights hold what forward read."""

        def run(cleanup: Cleanup) -> Any:
            unwatched(cleanup)
            self.reads.restore(cleanup)
            return work()

        if self.reads.is_lost():
            raise edited_error()
        return with_cleanup(run)


class LayerFrame(BlockFrame):
    """The keeper of a layer that stands on the tape.

    Attributes:
        args: Its inputs, with an `Operand` for each that the tape may drop.
        visible, hidden: What it has saved, until it stands on the tape.
    """

    recipe: LayerRecipe | None = None

    def __init__(self, tape: Tape, layer: BoundLayer) -> None:
        super().__init__(tape)
        self.layer, self.args = layer, list[Any]()
        self.visible, self.hidden = list[Tensor](), list[Tensor]()
        self._visible: list[Geometry | Kept] = []
        self._packed, self._is_unwatched = 0, False

    def pack(self, tensor: Tensor) -> tuple["LayerFrame", int]:
        """For the node that saves the inputs, which gives them back with their history."""
        self._packed += 1
        return self, self._packed - 1

    @staticmethod
    def unpack(packed: tuple["LayerFrame", int]) -> Tensor:
        return packed[0].argument(packed[1])

    def argument(self, place: int) -> Tensor:
        found = self.args[place]
        if type(found) is Operand:
            return saving.unpack(self.operands[found.place], is_for_node=False)
        return found

    def store(self, token: Tensor, visible: list[Tensor], hidden: Tensor) -> None:
        self.visible, self.hidden = visible, [hidden]

    def claim_visible(self, operands: list[Tensor], results: Iterable[Tensor]) -> int:
        """What it has saved of the tape's values is only a geometry on those from now on. Gives the
        bytes of the results among them."""
        places = {_torch.storage_id(each): place for place, each in enumerate(operands)}
        own, result_bytes = {_torch.storage_id(each): each for each in results}, 0
        for each in self.visible:
            if (key := _torch.storage_id(each)) in own:
                places[key] = len(self.operands)
                self.operands.append(saving.pack(self.tape, own[key]))
                result_bytes += each.untyped_storage().nbytes()
            self._visible.append(geometry_of(each, places[key]) if key in places else kept(each))
        self.visible = []
        return result_bytes

    def take(self) -> list[Tensor] | None:
        """A gradient inside forward keeps all that it reads, so that goes on the tape if it can."""
        tape, enforcer = self.tape, self.tape.enforcer
        if (
            not enforcer.in_backward
            and tape.watchers
            and not self.layer.guarded.program.graph.is_tiled
        ):
            return None
        found = self.opening(self._fetch)
        record, profile = tape.contents.step.record, self.profile
        needed_bytes = (profile.after_bytes or 0) + self.spare_bytes
        if profile.backward is not None:  # its kernels may take memory where no mode sees
            enforcer.make_room(needed_bytes)
            self._is_unwatched = not self.was_skipped
            for each in profile.backward if record is not None else ():
                record.reach(0, each)  # type: ignore[union-attr]
        elif not (tape.ledger.on_card or self.was_skipped or record is not None):
            self._is_unwatched = enforcer.may_take(needed_bytes)
        return found

    def assigned(self) -> dict[int, tuple[Tensor, Tensor]]:
        known = {} if self.recipe is None else self.recipe.reads.assigned
        return {at: known[id(each)] for at, each in enumerate(self.args) if id(each) in known}

    def give_up(self) -> None:
        """Its module runs again under eager's autograd, which only a watch can count."""
        tape = self.tape
        tape.profiles.for_speed &= tape.enforcer.in_backward or not tape.watchers
        self.opening(self._let_go)
        self._is_unwatched = False
        self.watch()

    def make_room(self, nbytes: int) -> None:
        if self.profile.backward is None:
            super().make_room(nbytes)

    def _let_go(self) -> None:
        if self.value.producer is not None or not _torch.keeps_graph():
            self.value.leave()

    def _fetch(self) -> list[Tensor]:
        tape, value, program = self.tape, self.value, self.layer.guarded.program
        if any(program.graph) and self.recipe and self.recipe.reads.is_edited_unseen():
            raise edited_error()  # its backward reads weights that eager's would not
        saved = list(map(self._tensor, self._visible))
        saved += unbundled(saving.storage_of(tape, value))
        self._let_go()
        if level := program.tiers.counts.index(len(saved) - len(self._visible)):
            assert self.recipe is not None
            part, places = program.tiers.refills[level - 1], range(len(self.args))
            inputs = [self.argument(at) if at in part.sources else None for at in places]
            with tape.enforcer.unmeasured():
                saved += self.recipe.refill(part, inputs, saved, self.was_skipped)
        if not _torch.keeps_graph():  # its backward frees each at its last use, as eager's does
            self.operands = []
        return saved

    def _tensor(self, saved: Geometry | Kept) -> Tensor:
        if isinstance(saved, Geometry):
            operand = saving.unpack(self.operands[saved.place], is_for_node=False)
            with _torch.modes_off(), _torch.function_modes_off():
                return saved.on(operand.untyped_storage())
        with _torch.function_modes_off():
            if _torch.version(saved.witness) != saved.version:
                raise edited_error()
        return saved.witness

    def advance(self, work: Callable[[], Any], handed: list[Tensor | None]) -> None:
        if not self._is_unwatched:
            work()
            return
        with_cleanup(lambda cleanup: unwatched(cleanup) or work())  # type: ignore[func-returns-value]
        tape = self.tape
        with tape.lock, _torch.function_modes_off():
            for each in handed:
                if each is not None and _torch.storage_id(each) not in tape.ledger.blocks:
                    tape.contents.appear(tape.ledger.enter(each.untyped_storage()), each)
            tape.ledger.read_allocator()

    def end_measuring(self) -> int | None:
        measured = super().end_measuring()
        return measured and (
            measured if self.profile.backward is None else self.profile.after_bytes
        )

    def keep(self) -> bool:
        thinning, bundle = self.value.thinning, self.value.find()
        is_thinned = thinning is not None and bundle is not None and thinning.level(bundle) > 0
        return not is_thinned and super().keep()
