"""Decide whether a layer runs with tiles or fused groups, and say what it then takes."""

import math
import weakref
from functools import partial

from .. import _torch
from ..layers.calls import BoundLayer, LayerCall
from ..layers.inexact import InexactProgram
from ..layers.programs import ExactProgram, aside
from ..layers.variants import Variants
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

_variants = weakref.WeakKeyDictionary[ExactProgram, Variants]()


def inexact_form(tape: Tape, call: LayerCall) -> LayerCall | None:
    """None if the layer is to give eager's bits."""
    step = tape.contents.step
    step.layer_bytes = max(step.layer_bytes, call.bound.sized.eager_bytes)
    request = tape.profiles.planner.request
    for tiles in (True, False) if request.known.needs_tiles else (False, True):
        is_wanted = wants_tiles(tape, call) if tiles else request.fuse
        if is_wanted and (found := variant(tape, call, tiles)) is not None:
            _variants_of(call).has_had_tiles |= tiles
            return found
    return None


def _variants_of(call: LayerCall) -> Variants:
    exact = call.bound.guarded.program
    assert isinstance(exact, ExactProgram)
    return _variants.get(exact) or _variants.setdefault(exact, Variants())


def variant(tape: Tape, call: LayerCall, tiles: bool) -> LayerCall | None:
    """With tiles or without, and fused if that was asked for. None if there is none that fits."""
    variants, room_bytes = _variants_of(call), _room_bytes(tape, call)

    def find(most_bytes: float, cleanup: Cleanup) -> LayerCall | None:
        off_tape(cleanup, _unchanged, _unchanged)  # measuring runs backwards of its own
        options = tape.profiles.planner.request, tiles, most_bytes, tape.profiles.may_take
        with _torch.function_modes_off(), tape.enforcer.warner.in_charge():
            return scripts.ungoverned(aside, variants.find, call, *options)

    if tiles and variants.may_go_low and tape.enforcer.cards.is_nearly_filled_by(room_bytes):
        if (found := with_cleanup(partial(find, _AMONG_FRAGMENTS * room_bytes))) is not None:
            return found
        variants.may_go_low = False
    return with_cleanup(partial(find, room_bytes))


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
    if sized.eager_bytes <= _SMALL_SHARE * room_bytes:
        return False
    variants, may_round = _variants_of(call), request.exact is False and not request.budget.is_min
    if request.known.needs_tiles:
        return True
    if variants.has_had_tiles or may_round:  # eager's bits are not worth any risk then
        return sized.eager_bytes > _RISKY_SHARE * room_bytes
    if sized.eager_bytes > variants.exact_bytes:  # its backward may come on top of all of those
        room_bytes -= tape.profiles.gradient_bytes
    assert isinstance(exact, ExactProgram)
    if sized.eager_bytes > room_bytes:
        least_bytes = exact.least_bytes(sized)
        if request.wanted.auto:  # to be wrong would end the job, so its inputs count twice
            least_bytes += 2 * sum(each.nbytes for each in call.inputs)
        if tape.profiles.prefers_inexact or least_bytes > room_bytes:
            return True
    variants.exact_bytes = max(variants.exact_bytes, sized.eager_bytes)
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
