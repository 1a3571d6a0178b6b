"""Which of the tensors that the user can reach a schedule reads after forward, and how."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir import Buffer, Call, Step
from ..ir.descriptions import describe


@dataclass(frozen=True)
class Reads:
    """What a schedule reads after forward, and so what the user must not edit before backward.

    Attributes:
        eagers: The sources that eager's backward reads.
        again: Those that are read for a value which eager keeps from forward.
        outputs_again: The same for the outputs.
        by_piece: The sources that each piece of backward, or a later one, reads.
        statistics: Whether forward normalizes by running statistics.
    """

    eagers: frozenset[int]
    again: frozenset[int]
    outputs_again: tuple[int, ...]
    by_piece: tuple[frozenset[int], ...]
    statistics: bool


def reads_of(
    step: Step, eager: Step, calls: Sequence[Call], ends: Sequence[int], is_exact: bool
) -> Reads:
    """`calls` are a schedule of `step`, whose pieces of backward end at the positions `ends`. Tile
    loops and fused groups repeat parts of forward inside their own calls, so unless the step
    `is_exact` every call counts as a rerun."""
    turn, forward = calls.index(step.calls[len(step.forward)]), set(step.forward)
    later = calls[turn + 1 :]
    reruns = (call for call in later if call in forward or call.repeats or not is_exact)
    again = {ref.buffer for call in reruns for ref in call.refs}
    read = {ref.buffer for call in later for ref in call.refs}
    eagers = {ref.buffer for call in eager.backward for ref in call.refs}
    pairs = enumerate(zip(step.outputs, eager.outputs, strict=True))
    outputs = tuple(
        index
        for index, (ours, theirs) in pairs
        if ours.buffer.source is None
        and (ours.buffer in again or (ours.buffer in read and theirs.buffer not in eagers))
    )
    by_piece, left = [], frozenset[int]()
    for start, end in reversed(list(zip((turn, *ends), ends, strict=False))):
        left |= _sources({ref.buffer for call in calls[start + 1 : end + 1] for ref in call.refs})
        by_piece.append(left)
    return Reads(
        _sources(eagers),
        _sources(again) | (_sources(read) - _sources(eagers)),
        outputs,
        tuple(reversed(by_piece)),
        any(describe(call.op).without_statistics and not call.args[5] for call in eager.forward),
    )


def _sources(buffers: set[Buffer]) -> frozenset[int]:
    return frozenset(each.source for each in buffers if each.source is not None)
