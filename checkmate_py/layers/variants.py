"""Choose, for one call of a layer, a program with tiles or fused groups that fits."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import UnsupportedError
from ..planning.fused import fused
from ..planning.prepared import Prepared
from ..planning.request import Request
from ..planning.solution import Miss, or_miss
from ..planning.tile_search import TileSearch
from .calls import BoundLayer, GuardedProgram, LayerCall
from .inexact import InexactProgram, Need, as_a_whole
from .programs import ExactProgram, MayTake, Sized

_MOST_TILINGS = 4  # for one program

_log = logging.getLogger("checkmate_py")


class LayerRoom(NamedTuple):
    """What a whole step may take, and the most that one layer of it may hold."""

    step_bytes: float
    left_bytes: float


class Variants:
    """The inexact programs that have been made from one exact one. Each serves all its sizes."""

    def __init__(self) -> None:
        self._whole: Prepared | None = None
        self._lent: dict[int, Tensor] = {}  # only while it measures, since FSDP takes them back
        self._made: list[InexactProgram] = []
        self._searched: set[tuple[object, ...]] = set()

    def find(
        self, call: LayerCall, request: Request, tiles: bool, room: LayerRoom, may_take: MayTake
    ) -> LayerCall | None:
        """`call` with a program that is fused if the request says so, that has `tiles` or has none,
        and that fits the `room`. Any kernel that it runs, it first makes room for.
        """
        exact = call.bound.guarded.program
        assert isinstance(exact, ExactProgram)
        weights = [*enumerate([*call.inputs, *call.bound.weights])][exact.inputs - exact.weights :]
        plain = {at: each for at, each in weights if type(each) in (Tensor, nn.Parameter)}
        made_up_bytes = max((each.nbytes for at, each in weights if at not in plain), default=0)
        try:
            self._lent.update(plain)
            return self._find(
                call, request, tiles, room, lambda nbytes: may_take(nbytes + made_up_bytes)
            )
        finally:
            self._lent.clear()

    def _find(
        self, call: LayerCall, request: Request, tiles: bool, room: LayerRoom, may_take: MayTake
    ) -> LayerCall | None:
        layer, room_bytes = call.bound, room.left_bytes
        sought_bytes = min(room.step_bytes, 2 * room_bytes)  # a search leaves half of it free
        for program in self._programs(layer, request, tiles, sought_bytes, may_take):
            sized = program.at(layer.sized.geometry)
            assert isinstance(sized, Sized)
            need = program.known_need(sized)
            if need is None or need.whole_bytes > room_bytes:
                need = _measured(program, sized, room_bytes, may_take)
            if need is not None and need.whole_bytes <= room_bytes:
                guarded = GuardedProgram(program, layer.guarded.guard, {})
                spared_bytes = layer.sized.hidden_bytes - sized.hidden_bytes
                bound = replace(layer, guarded=guarded, sized=sized, spared_bytes=spared_bytes)
                return call._replace(bound=bound)
        return None

    def _programs(
        self, layer: BoundLayer, request: Request, tiles: bool, room_bytes: float, may_take: MayTake
    ) -> Iterator[InexactProgram]:
        exact, sized, kind = layer.guarded.program, layer.sized, (tiles, request.fuse)
        assert isinstance(exact, ExactProgram)
        known = [each for each in self._made if each.graph == kind]
        yield from known
        key = (kind, sized.geometry, room_bytes) if tiles else (kind,)
        if key in self._searched or len(known) >= _MOST_TILINGS:
            return
        if not (tiles or may_take(min(sized.eager_bytes, 2 * exact.least_bytes(sized)))):
            return
        self._searched.add(key)
        if (whole := self._whole) is None:
            step = replace(as_a_whole(exact.first), inputs=exact.inputs - exact.weights)
            weights: Any = {at: partial(self._lent.get, at) for at in range(len(step.sources))}
            whole = self._whole = Prepared.of(step, False, weights)
        search = TileSearch(whole, sized.sizes, replace(request, costs="estimate"))
        for form in search.without_reruns(int(room_bytes)) if tiles else [whole]:
            if request.fuse:
                if tiles and not may_take(form.floor_bytes(sized.sizes)):
                    continue
                form = fused(form, sized.sizes, request.costs)
            self._made.append(InexactProgram(exact, form, sized.sizes))
            yield self._made[-1]


def _measured(
    program: InexactProgram, sized: Sized, room_bytes: float, may_take: MayTake
) -> Need | None:
    """No kernel takes more alone than the whole call does."""
    if program.is_measured(sized):
        return program.known_need(sized)
    least_bytes = program.least_need(sized).whole_bytes
    if least_bytes > room_bytes or not may_take(least_bytes):
        return None
    try:
        found = or_miss(program.need, sized)
    except UnsupportedError as error:
        found = Miss(str(error))
    if isinstance(found, Miss):
        _log.info("a layer cannot have tiles or groups: %s", found.reason)
        return None
    return found
