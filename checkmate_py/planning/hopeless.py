"""Refuse, with no measuring and no search, a step that cannot fit the device under any plan."""

import weakref
from typing import Any

from ..budget import format_bytes
from ..ir import Buffer, Call, Step
from ..ir.descriptions import describe
from ..ir.sizes import Sizes
from ..text import printable
from .floor import GRADIENTS_ADVICE, SMALLER_ADVICE
from .footprint import SURELY_OVER
from .prepared import Prepared
from .room import Room
from .solution import Miss
from .tiled import restated

_Operands = dict[tuple[Any, ...], Call]
"""The bytes of each tensor that a call holds at once, and the first call that holds just those."""

_all = weakref.WeakKeyDictionary[Prepared, _Operands]()
_never_tiled = weakref.WeakKeyDictionary[Prepared, _Operands]()


def by_results(room: Room, prepared: Prepared, sizes: Sizes) -> Miss | None:
    """Every plan ends with the gradients and the outputs in hand."""
    step = prepared.step
    made = {each for each in step.results if _counts(each, prepared)}
    if (needed := sum(sizes(each.layout.nbytes) for each in made)) <= room.most_bytes:
        return None
    gradients = made & {step.gradients[each].buffer for each in step.trained}
    gradient_bytes = sum(sizes(each.layout.nbytes) for each in gradients)
    advice = GRADIENTS_ADVICE
    if 2 * gradient_bytes < needed:
        advice = f"{SMALLER_ADVICE}, or compute the loss in forward and name it in outputs="
    held = (
        f"{format_bytes(gradient_bytes)} of the weights' gradients and"
        f" {format_bytes(needed - gradient_bytes)} of other results"
    )
    return _miss(room, needed, held, advice)


def by_operators(room: Room, prepared: Prepared, sizes: Sizes, tiles: bool) -> Miss | None:
    """An unfused graph holds each operator's tensors at once, unless `tiles` can cut them."""

    def too_large(operands: _Operands) -> tuple[int, Call] | None:
        found = ((sum(map(sizes, each)), call) for each, call in operands.items())
        largest = max(found, key=lambda each: each[0], default=None)
        return largest if largest and largest[0] > SURELY_OVER * room.most_bytes else None

    if prepared not in _all:
        _all[prepared] = _operands(prepared.step, prepared)
    found = too_large(_all[prepared])
    if found and tiles:
        if prepared not in _never_tiled:
            _never_tiled[prepared] = _operands(restated(prepared), prepared, skips_tiled=True)
        found = too_large(_never_tiled[prepared])
    if not found:
        return None
    needed, call = found
    where = printable(call.scope) or "the module itself"
    return _miss(room, needed, f"the tensors of {call.label} in {where}", SMALLER_ADVICE)


def _operands(step: Step, prepared: Prepared, skips_tiled: bool = False) -> _Operands:
    found: _Operands = {}
    for call in step.calls:
        if not (call.is_marker or (skips_tiled and describe(call.op).splits)):
            # A step with tiles has yet to be told which results can take an input's place.
            may_overwrite = skips_tiled and len(call.made) == 1
            made = () if may_overwrite or call.overwrites else call.made
            held = dict.fromkeys((*(ref.buffer for ref in call.refs), *made))
            key = tuple(each.nbytes for each in held if _counts(each, prepared))
            found.setdefault(key, call)
    return found


def _counts(buffer: Buffer, prepared: Prepared) -> bool:
    return buffer.source is None and buffer.layout.device.type == prepared.table.device.type


def _miss(room: Room, needed: int, held: str, advice: str) -> Miss:
    shortfall = room.shortfall(needed, "at least ")
    ways = f"{advice}{room.ways_round}{room.cure(needed)}"
    return Miss(f"{shortfall}. Any plan holds {held}. {ways}", needed, True)
