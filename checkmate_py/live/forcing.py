"""Give deferred tensors their values: narrow ones by a sweep in tiles, and wide ones whole."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..budget import format_bytes
from ..capture import layouts
from ..capture.sandbox import capturing
from ..deferred import calls, tensor
from ..deferred.calls import Result
from ..deferred.operands import Held
from ..errors import BudgetError, CheckmateError
from ..ir import Call
from ..ir.blocks import BlockOp, Kind
from ..layers.calls import LayerCall
from ..layers.programs import ExactProgram, aside
from ..layers.sweeps import Inputs
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.refusal import users_line
from . import rounding, saving, scripts
from .layer_blocks import LayerBlock
from .layer_frame import unwatched
from .tape import Tape
from .watching import forward_tape, is_live, is_off_tape


def has_tapes_hooks() -> bool:
    hooks = _torch.saved_tensor_hooks()
    return hooks is not None and hooks[1] is saving.unpack


def may_put_off() -> bool:
    """Not inside a block, whose rerun would find the tensor in another state."""
    if (
        capturing()
        or is_off_tape()
        or _torch.under_transform()
        or torch.is_inference_mode_enabled()
    ):
        return False
    tape = forward_tape()
    return tape.survey is None if tape is not None else not is_live()


@contextlib.contextmanager
def _as_forward() -> Iterator[None]:
    """Each call then sets for itself what was in force when it was put off."""
    with torch.inference_mode(False), calls.as_then((None, None), has_grad=True):
        yield


def make_real(results: list[Result], reader: str) -> None:
    """`reader` is the name of the function that needs them."""
    if (tape := forward_tape()) is not None and tape.survey is not None:
        tape.survey.object_to("it reads a tensor that has been put off")
    if wide := [each for each in results if each.form.is_wide]:
        _make_whole(wide, f"{reader}{users_line()}")
    force(results)


def force(results: list[Result]) -> None:
    """These are narrow. A sweep has at most one gradient to wait for, unless they all lead to the
    same tensor. So one that is only logged costs backward nothing."""
    for result in results:
        while result.call.tensor(result.place) is not None:
            terms = _terms(result, only_with_gradients=True) or _terms(result)[:1]
            others = (each for each in calls.related(terms) if not each.form.is_wide)
            terms += (t for each in others for t in _terms(each) if not t.form.requires_grad)
            wanted = [
                each for call in dict.fromkeys(t.call for t in terms) for each in call.results
            ]
            with _as_forward():
                values = _swept(wanted) if wanted else {}
                if values is not None:
                    _deliver(values, result)
            if values is None:
                _make_whole([result], None)


def _terms(result: Result, only_with_gradients: bool = False) -> list[Result]:
    """The narrow results of wide ones from which it is computed."""
    found, terms = [result], []
    for each in found:
        if each.form.requires_grad or not only_with_gradients:
            if each.call.reads_wide:
                terms.append(each)
            else:
                found += (other for other in each.call.read if other not in found)
    return terms


def _deliver(values: dict[Result, Tensor], result: Result) -> None:
    """Make real all that needs no other sweep, and let what is still put off read that."""
    narrow = [each for each in calls.related([*values, result]) if not each.form.is_wide]
    ready = [each for each in narrow if all(term in values for term in _terms(each))]
    read = [each for call in calls.living for each in call.read if each in values]
    _turn(calls.computed([*ready, *read], values))


def _turn(values: dict[Result, Tensor]) -> None:
    for result, value in values.items():
        if (held := result.call.tensor(result.place)) is not None:
            tensor.turn_into(held, value)
            values[result] = held
    for call in list(calls.living):
        call.leaves = [
            Held(values[e]) if type(e) is Result and e in values else e for e in call.leaves
        ]


def _make_whole(results: list[Result], reader: str | None) -> None:
    """All that is related runs as it was written, so that views and hooks are eager's."""
    wanted = calls.related(results)
    try:
        with _as_forward():
            _turn(calls.computed(wanted, {}))
    except BudgetError as error:
        tape, deferred = forward_tape(), calls.leading_to(wanted)
        if (
            tape is not None
            and reader is None
            and not tape.profiles.planner.request.known.needs_tiles
        ):
            tape.profiles.planner.request = tape.profiles.planner.request.with_tiles()
            return
        obstacle = reader or next(filter(None, (each.obstacle for each in deferred)), None)
        size = format_bytes(max(e.form.layout.nbytes for call in deferred for e in call.results))
        cause = f"{obstacle} cannot run in tiles" if obstacle else "no tiles were found that fit"
        message = f"a tensor of {size} has to be made whole, since {cause}. So {error}"
        raise BudgetError(message, error.smallest_found) from None


def _swept(wanted: list[Result]) -> dict[Result, Tensor] | None:
    """None if the calls are to run as they were written. Outside their limit they enter it again,
    and there they would have no better way."""
    deferred, is_outside = calls.leading_to(wanted), not is_live()
    if any(each.form.is_wide for each in wanted) or not may_put_off():
        return None
    with deferred[0].enter() if is_outside else contextlib.nullcontext():
        tape = forward_tape()
        if tape is None or (any(e.form.requires_grad for e in wanted) and not has_tapes_hooks()):
            return None
        find = partial(scripts.ungoverned, _find, tape, deferred, Inputs(deferred), wanted)
        if (call := find(False)) is None or not (is_outside or _needs_tiles(tape, call, wanted)):
            return None
        tiled = rounding.variant(tape, call, tiles=True)
        # Some tiles can be shown to be right only at one size.
        if tiled is None and call.bound.sized.sizes.symbols and (call := find(True)):
            tiled = rounding.variant(tape, call, tiles=True)
        if tiled is None:
            return None
        outputs = with_cleanup(partial(_run, tape, tiled))
    for each in deferred:
        each.was_tiled = True
    for hook in (hook for each in deferred for hook in each.hooks):
        for output in (each for each in outputs if each.requires_grad):
            output.register_hook(hook)
    return dict(zip(wanted, outputs, strict=True))


def _find(tape: Tape, *what: Any) -> LayerCall | None:
    try:
        found = aside(tape.profiles.sweeps.find, *what, may_take=layouts.only_in_tiles)
    except CheckmateError as error:
        found = str(error)
    if isinstance(found, str):
        logging.getLogger("checkmate_py").info("deferred calls have no graph: %s", found)
        return None
    return found


def _needs_tiles(tape: Tape, call: LayerCall, wanted: list[Result]) -> bool:
    """Whether the calls would not fit as they were written, in forward or in backward. What the
    user holds now is taken to be held until then."""
    program, sized = call.bound.guarded.program, call.bound.sized
    assert isinstance(program, ExactProgram)
    forward_bytes = calls.least_bytes(held := calls.related(wanted))
    wide = {each.form.storage: each.form.layout.nbytes for each in held if each.form.is_wide}
    least_bytes = max(forward_bytes, program.least_bytes(sized) + sum(wide.values()))
    step = tape.contents.step
    step.layer_bytes = max(step.layer_bytes, forward_bytes + sized.eager_bytes)
    return is_too_much(tape, least_bytes, forward_bytes + sized.eager_bytes)


def is_too_much(tape: Tape, least_bytes: int, likely_bytes: int = 0) -> bool:
    """By default only what is sure not to fit is. Where tiles are wanted, or a miss would end the
    job, so is all that would fill half of the room."""
    request = tape.profiles.planner.request
    room_bytes = tape.enforcer.room_bytes() - tape.enforcer.fixed_bytes()
    if request.budget.auto or request.known.needs_tiles or request.exact is False:
        return request.budget.is_min or 2 * max(least_bytes, likely_bytes) > room_bytes
    return least_bytes > room_bytes


def _run(tape: Tape, call: LayerCall, cleanup: Cleanup) -> list[Tensor]:
    layer, profile = call.bound, rounding.profile_of(tape, call.bound)
    tape.enforcer.make_room(profile.demand.total_bytes)
    if layer.guarded.program.uses:
        (block := LayerBlock(tape, call)).entrust(cleanup)
        return list(call.result(block.run_off_tape(profile)).values())
    unwatched(cleanup)
    outputs = layer.repeat(call.inputs, is_whole=True)[1]
    made = [tape.ledger.block_of(each.untyped_storage()) for each in outputs]
    tape.contents.step.note(layer.sized.geometry)
    if (record := tape.contents.step.record) is not None:
        op = BlockOp(type(layer.module).__name__, Kind.LAYER, layer.guarded.program.graph)
        with _torch.modes_off():
            for each in call.inputs:
                tape.contents.cell_of(each)
            own = Call(op, record.refs(call.inputs, {})[0], scope=tape.scopes.name)
        record.call(own, False, profile.demand, None, [], list(dict.fromkeys(made)))
    return list(call.result(outputs).values())


def settle(tape: Tape) -> None:
    """Forward ends. The newest go first, so that a loss takes all its terms into one sweep. A wide
    tensor that nothing has read is made if there is room for it and its gradient."""
    own = [each for each in calls.held_results() if each.call in tape.deferred]
    force([each for each in reversed(own) if not each.form.is_wide])
    for each in own:
        if each.call.tensor(each.place) is None:
            continue
        related = calls.related([each])
        room_bytes = tape.enforcer.room_bytes() - tape.enforcer.fixed_bytes()
        copies = 2 if any(other.form.requires_grad for other in related) else 1
        is_read = any(call.was_tiled for call in calls.leading_to(related))
        fits = copies * calls.least_bytes(related) <= room_bytes
        if fits and not (is_read or tape.profiles.planner.request.exact is False):
            _make_whole(related, "the end of forward")
    left = calls.leading_to(each for each in own if each.call.tensor(each.place) is not None)
    with _torch.modes_off(), _torch.function_modes_off():
        for held in (each for call in left for each in call.leaves if type(each) is Held):
            if tape.contents.cell_of(held.tensor).value.number < 0:
                held.share()
    tape.deferred.clear()
