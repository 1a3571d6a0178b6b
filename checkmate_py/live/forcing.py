"""Give deferred tensors their values: narrow ones by a sweep in tiles, and wide ones whole."""

import contextlib
import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _torch
from ..budget import format_bytes
from ..capture import layouts
from ..capture.sandbox import capturing
from ..deferred import calls, tensor
from ..deferred.calls import Result
from ..deferred.foreseeing import NARROW
from ..deferred.operands import Held
from ..errors import BudgetError, CheckmateError
from ..ir import Call
from ..ir.blocks import BlockOp, Kind
from ..layers.calls import LayerCall
from ..layers.programs import ExactProgram, aside
from ..layers.sweeps import Inputs
from ..tracing import writes
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.refusal import users_line
from . import rounding, saving, scripts
from .layer_blocks import LayerBlock
from .layer_frame import unwatched
from .tape import Tape
from .watching import forward_tape, is_live, is_off_tape

_WITH_A_LOSS = 5  # copies of the logits


def has_tapes_hooks() -> bool:
    hooks = _torch.saved_tensor_hooks()
    return hooks is not None and hooks[1] is saving.unpack


def may_put_off() -> bool:
    """Not inside a block, whose rerun would find the tensor in another state."""
    if capturing() or is_off_tape() or _torch.under_transform():
        return False
    tape = forward_tape()
    return tape.survey is None if tape is not None else not is_live()


@contextlib.contextmanager
def _as_forward(result: Result) -> Iterator[None]:
    """Each call then sets for itself what was in force when it was put off."""
    with (
        _torch.excluding_only(calls.leading_to([result])[0].excluded_keys),
        torch.inference_mode(False),
        calls.as_then((None, None), has_grad=True),
    ):
        yield


def is_small(result: Result) -> bool:
    return math.prod(result.form.layout.shape) <= NARROW * result.call.width


def make_real(results: list[Result], reader: str) -> None:
    """`reader` is the name of the function that needs them."""
    if (tape := forward_tape()) is not None and tape.survey is not None:
        tape.survey.object_to("it reads a tensor that has been put off")
    for each in results:
        _narrow_if_small(each)
    if wide := [each for each in results if each.form.is_wide]:
        _make_whole(wide, f"{reader}{users_line()}")
    force(results)


def _narrow_if_small(result: Result) -> None:
    """What has been made from a small piece of a product can be a sweep's result."""
    storage = result.form.storage
    views = [e for call in calls.living for e in call.results if e.form.storage is storage]
    if result.form.is_wide and all(map(is_small, views)):
        for call, place in views:
            call.forms[place] = call.forms[place]._replace(is_wide=False)


def force(results: list[Result]) -> None:
    """These are narrow. A sweep has the terms that lead to one of them from the same wide tensor,
    and all that needs no gradient. So one that is only logged costs backward nothing."""
    for result in results:
        while result.call.tensor(result.place) is not None:
            terms = _sharing(_terms(result, only_with_gradients=True)) or _terms(result)[:1]
            if early := _held_on_the_way(terms):
                force(early)
                continue
            others = (each for each in calls.related(terms) if not each.form.is_wide)
            idle = [t for each in others for t in _terms(each) if not t.form.requires_grad]
            with _as_forward(result):
                values = _swept([*terms, *idle], terms[:1]) if terms else {}
                if values is not None:
                    _deliver(values, result)
            if values is None:
                _make_whole([result], None)


def _sharing(terms: list[Result]) -> list[Result]:
    """The first, and those that come from the same products. Others need their own backward."""
    own = set(calls.leading_to(terms[:1]))
    return [each for each in terms if not own.isdisjoint(calls.leading_to([each]))]


def _held_on_the_way(terms: list[Result]) -> list[Result]:
    """The narrow tensors whose gradients the user could ask for, and a sweep would go round."""
    inner = {each for call in calls.leading_to(terms) for each in call.read}
    narrow = (each for each in inner if each.form.requires_grad and not each.form.is_wide)
    held = (each for each in narrow if each.call.tensor(each.place) is not None)
    return sorted(held, key=lambda each: each.call.number)[:1]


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
        with _as_forward(results[0]):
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
        cause = f"no tiles were found that fit{results[0].call.line}"
        cause = f"{obstacle} cannot run in tiles" if obstacle else cause
        message = f"a tensor of {size} has to be made whole, since {cause}. So {error}"
        raise BudgetError(message, error.smallest_found) from None


def _swept(terms: list[Result], at_least: list[Result]) -> dict[Result, Tensor] | None:
    """None if the calls are to run as they were written. Outside their limit they enter it."""
    if not may_put_off():
        return None
    with terms[0].call.enter() if not is_live() else contextlib.nullcontext():
        if (tape := forward_tape()) is None:
            return None
        # Terms that read the rows and the columns of one tensor can share no tiles.
        for some in (terms, at_least) if terms != at_least else (terms,):
            wanted = [e for call in dict.fromkeys(each.call for each in some) for e in call.results]
            if (tiled := _tiled(tape, wanted)) is not None:
                break
        if not tiled:
            return None
        outputs = with_cleanup(partial(_run, tape, tiled))
    for call in (deferred := calls.leading_to(wanted)):
        call.was_tiled = True
    for hook in (hook for each in deferred for hook in each.hooks):
        for output in (each for each in outputs if each.requires_grad):
            output.register_hook(hook)
    return dict(zip(wanted, outputs, strict=True))


def _tiled(tape: Tape, wanted: list[Result]) -> LayerCall | Literal[False] | None:
    """False if they need no tiles, and None if there are none that fit."""
    deferred, has_gradients = calls.leading_to(wanted), any(e.form.requires_grad for e in wanted)
    if any(each.form.is_wide for each in wanted) or (has_gradients and not has_tapes_hooks()):
        return None
    find = partial(scripts.ungoverned, _find, tape, deferred, Inputs(deferred), wanted)
    if (call := find(False)) is None:
        return None
    if not _needs_tiles(tape, call, wanted):
        return False
    tiled = rounding.variant(tape, call, tiles=True)
    # Some tiles can be shown to be right only at one size.
    if tiled is None and call.bound.sized.sizes.symbols and (call := find(True)):
        tiled = rounding.variant(tape, call, tiles=True)
    return tiled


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
    if any(each.was_tiled for each in calls.leading_to(wanted)):
        return True
    if tape.deferred and any(each.form.is_wide and each.form.requires_grad for each in held):
        least_bytes += max(wide.values())  # forward goes on, and may add another term's gradient
    step = tape.contents.step
    step.layer_bytes = max(step.layer_bytes, forward_bytes + sized.eager_bytes)
    return is_too_much(tape, least_bytes, forward_bytes + sized.eager_bytes)


def is_too_much(tape: Tape, least_bytes: int, likely_bytes: int = 0) -> bool:
    """By default only what is sure not to fit is. Where tiles are wanted, or a miss would end the
    job, so is all that would fill half of the room."""
    request = tape.profiles.planner.request
    room_bytes = tape.enforcer.most_room_bytes() - tape.enforcer.fixed_bytes()
    if request.wanted.auto or request.known.needs_tiles or request.exact is False:
        return request.budget.is_min or 2 * max(least_bytes, likely_bytes) > room_bytes
    return least_bytes > room_bytes


def _run(tape: Tape, call: LayerCall, cleanup: Cleanup) -> list[Tensor]:
    layer, profile = call.bound, rounding.profile_of(tape, call.bound)
    tape.enforcer.make_room(profile.demand.total_bytes)
    if layer.guarded.program.uses:
        (block := LayerBlock(tape, call)).entrust(cleanup)
        return list(call.result(block.run_off_tape(profile)).values())
    unwatched(cleanup)
    tape.contents.step.is_exact = False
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


def settle(tape: Tape, counts_outside: bool) -> None:
    """Forward ends. The newest go first, so that a loss takes all its terms into one sweep. Wide
    tensors that nothing has read are made if there is room for them, their gradients and, where
    that is counted, a loss on them."""
    own = [each for each in calls.held_results() if each.call in tape.deferred]
    tape.deferred.clear()
    force([each for each in reversed(own) if not each.form.is_wide])
    wide = calls.related(each for each in own if each.call.tensor(each.place) is not None)
    is_unread = wide and not any(call.was_tiled for call in calls.leading_to(wide))
    if is_unread and tape.profiles.planner.request.exact is not False:
        has_gradients = any(each.form.requires_grad for each in wide)
        copies = 1 if not has_gradients else _WITH_A_LOSS if counts_outside else 2
        room_bytes = tape.enforcer.room_bytes() - tape.enforcer.fixed_bytes()
        if copies * calls.least_bytes(wide) <= room_bytes:
            _make_whole(wide, "the end of forward")
    protect(own, tape)


def protect(results: list[Result], tape: Tape | None) -> None:
    """No tape is going to tell those that are still put off of a write to what they read."""

    def copied(tensor: Tensor) -> Tensor:
        return writes.copy_of(tensor) if tape is None or tensor.is_cpu else tape.copy_of(tensor)

    left = calls.leading_to(each for each in results if each.call.tensor(each.place) is not None)
    with _torch.modes_off(), _torch.function_modes_off():
        for held in (each for call in left for each in call.leaves if type(each) is Held):
            held.protect(copied)
