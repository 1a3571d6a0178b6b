"""Decide whether a layer runs with tiles or fused groups, and say what it then takes."""

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from operator import is_not

from torch import nn

from .. import _torch
from ..layers.calls import BoundLayer, LayerCall
from ..layers.inexact import InexactProgram
from ..layers.programs import ExactProgram, aside
from ..layers.variants import LayerRoom, Variants
from ..tracing.cleanup import Cleanup, with_cleanup
from . import scripts
from .demands import Demand
from .profiles import Profile
from .settings import ModuleSettings
from .tape import Tape
from .thinning import as_demands
from .watching import off_tape

_SMALL_SHARE = 1 / 4  # of the budget; tiles would gain little on a layer that holds no more
_RISKY_SHARE = 1 / 2  # with a layer that holds more, the rest of the step may not fit
# Of the budget. On a full GPU no cached block would hold a larger tensor, so that each step would
# wait while the allocator gives its cache back.
_AMONG_FRAGMENTS = 1 / 3


@dataclass
class _History:
    """What the calls of one exact program have shown.

    Attributes:
        later_bytes: The new gradients that the backward of its first call comes on top of.
        may_go_low: No search for a variant that leaves most of the room free has failed.
        has_had_tiles: Some call has needed them.
        exact_bytes: What eager holds for the largest call that has done without.
    """

    later_bytes: int
    variants: Variants = field(default_factory=Variants)
    may_go_low: bool = True
    has_had_tiles: bool = False
    exact_bytes: int = 0


_histories = weakref.WeakKeyDictionary[ExactProgram, _History]()


def inexact_form(tape: Tape, call: LayerCall) -> LayerCall | None:
    """None if the layer is to give eager's bits."""
    step = tape.contents.step
    step.layer_bytes = max(step.layer_bytes, call.bound.sized.eager_bytes)
    request = tape.profiles.planner.request
    for tiles in (True, False) if request.known.needs_tiles else (False, True):
        is_wanted = wants_tiles(tape, call) if tiles else request.fuse
        if is_wanted and (found := variant(tape, call, tiles)) is not None:
            _history_of(tape, call).has_had_tiles |= tiles
            return found
    return None


def _history_of(tape: Tape, call: LayerCall) -> _History:
    exact, layer = call.bound.guarded.program, call.bound.module
    assert isinstance(exact, ExactProgram)
    if exact not in _histories:
        with _torch.function_modes_off():
            _histories[exact] = _History(_later_gradient_bytes(tape.scopes.model, layer))
    return _histories[exact]


def _later_gradient_bytes(model: nn.Module | None, layer: nn.Module) -> int:
    """A first step has yet to meet the modules that run after `layer`. Only those of its own kind
    that follow it in a stack are sure to. A hook may free its weight's gradient at once."""
    holders = () if model is None else nn.Module.modules(model)
    stacks = (each for each in holders if isinstance(each, nn.ModuleList | nn.Sequential))
    later = (one for each in stacks for one in dropwhile(partial(is_not, layer), each))
    weights = {one for each in later if type(each) is type(layer) for one in each.parameters()}
    return sum(
        each.nbytes
        for each in weights.difference(layer.parameters())
        if type(each) is nn.Parameter and each.requires_grad
        if each.grad is None and not _torch.gradient_hooks(each)
    )


def _left_bytes(tape: Tape, history: _History, room_bytes: float) -> float:
    """What later layers' gradients leave of the room, where they are sure to stay in it. If they
    alone would fill it, nothing is gained by a smaller layer."""
    may_leave = tape.profiles.has_met_fsdp or tape.enforcer.ceiling.relieve is not None
    if may_leave or tape.profiles.planner.request.budget.is_min:
        return room_bytes
    return room_bytes - history.later_bytes if history.later_bytes < room_bytes else room_bytes


def variant(tape: Tape, call: LayerCall, tiles: bool) -> LayerCall | None:
    """With tiles or without, and fused if that was asked for. None if there is none that fits."""
    history, room_bytes = _history_of(tape, call), _room_bytes(tape, call)
    left_bytes = _left_bytes(tape, history, room_bytes)

    def find(room: LayerRoom, cleanup: Cleanup) -> LayerCall | None:
        off_tape(cleanup, _unchanged, _unchanged)  # measuring runs backwards of its own
        options = tape.profiles.planner.request, tiles, room, tape.profiles.may_take
        with _torch.function_modes_off(), tape.enforcer.warner.in_charge():
            return scripts.ungoverned(aside, history.variants.find, call, *options)

    if tiles and history.may_go_low and tape.enforcer.cards.is_nearly_filled_by(room_bytes):
        low = LayerRoom(low_bytes := _AMONG_FRAGMENTS * room_bytes, min(low_bytes, left_bytes))
        if (found := with_cleanup(partial(find, low))) is not None:
            return found
        history.may_go_low = False
    found = with_cleanup(partial(find, LayerRoom(room_bytes, left_bytes)))
    if found is None and tiles and left_bytes < room_bytes:  # some of those may get no gradient
        found = with_cleanup(partial(find, LayerRoom(room_bytes, room_bytes)))
    return found


def _room_bytes(tape: Tape, call: LayerCall) -> float:
    """For "min", tiles must go lower than the tape could."""
    request, exact = tape.profiles.planner.request, call.bound.guarded.program
    if request.budget.is_min and request.exact is False and isinstance(exact, ExactProgram):
        return exact.least_bytes(call.bound.sized) or call.bound.sized.eager_bytes
    return tape.enforcer.room_bytes()


def _unchanged(tensor: object) -> object:
    return tensor


def wants_tiles(tape: Tape, call: LayerCall) -> bool:
    """By default only where the tape is sure not to fit, or has been seen not to."""
    request, exact = tape.profiles.planner.request, call.bound.guarded.program
    sized = call.bound.sized
    room_bytes = max(_room_bytes(tape, call), tape.enforcer.ceiling.relieved_bytes)
    if request.exact or room_bytes == math.inf:
        return False
    left_bytes = _left_bytes(tape, history := _history_of(tape, call), room_bytes)
    if sized.eager_bytes <= min(_SMALL_SHARE * room_bytes, left_bytes):
        return False
    if request.known.needs_tiles:
        return True
    may_round = request.exact is False and not request.budget.is_min
    if history.has_had_tiles or may_round:  # eager's bits are not worth any risk then
        return sized.eager_bytes > min(_RISKY_SHARE * room_bytes, left_bytes)
    if sized.eager_bytes > history.exact_bytes:  # its backward may come on top of all of those
        if sized.eager_bytes > _SMALL_SHARE * room_bytes:
            left_bytes = min(left_bytes, room_bytes - tape.profiles.gradient_bytes)
        room_bytes = left_bytes
    assert isinstance(exact, ExactProgram)
    if sized.eager_bytes > room_bytes:
        least_bytes = exact.least_bytes(sized)
        if request.wanted.auto:  # to be wrong would end the job, so its inputs count twice
            least_bytes += 2 * sum(each.nbytes for each in call.inputs)
        if tape.profiles.prefers_inexact or least_bytes > room_bytes:
            return True
    history.exact_bytes = max(history.exact_bytes, sized.eager_bytes)
    return False


def profile_of(tape: Tape, layer: BoundLayer) -> Profile:
    """The profile of an inexact program, from its kernels."""
    program, sized = layer.guarded.program, layer.sized
    assert isinstance(program, InexactProgram)
    need, uses_fsdp = program.known_need(sized), tape.profiles.has_met_fsdp
    assert need is not None
    key = program.serial, uses_fsdp
    if (profile := tape.profiles.at(key, need)) is not None:
        return profile
    works, like = sized.works, Demand.of_all([], program.device, 0, 0)
    parts = as_demands(
        [*works.first, *(w for each in works.tiers for w in each), *works.last], like
    )
    parts[0].workspace_bytes = need.workspace_bytes
    profile = Profile(
        ModuleSettings(()),
        [],
        [],
        [],
        need.hidden_bytes,
        0,
        0,
        Demand.of_all(parts, program.device, need.output_bytes, need.forward_bytes),
        uses_fsdp,
        reads_statistics=program.reads_statistics,
        may_chain=not uses_fsdp,
        is_steady=True,
        is_opaque=True,
        after_bytes=need.after_bytes,
        backward=as_demands(program.backward_works(sized), like),
    )
    tape.profiles.add(key, need, profile)
    return profile
