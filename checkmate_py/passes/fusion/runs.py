"""Divide calls into runs of fusible ones, with each call moved to the run where it saves most."""

from collections import defaultdict
from collections.abc import Callable, Sequence, Set

from ...ir import Buffer, Call
from . import views

Measure = Callable[[Buffer], int]


def places(
    calls: Sequence[Call], fusible: Set[Call], lasting: Set[Buffer], nbytes: Measure
) -> dict[Call, int]:
    """Each call's place. A run has an even one, and any other call an odd one of its own.

    A call is moved only where that holds no more memory. `lasting` are the buffers that something
    after all of `calls` reads.
    """
    place: dict[Call, int] = {}
    makers: dict[Buffer, Call] = {}
    readers: dict[Buffer, list[Call]] = defaultdict(list)
    run = 0
    for call in calls:
        inside = (ref for ref in call.refs if place.get(makers.get(ref.buffer, call)) == run)
        if call not in fusible:
            place[call], run = run + 1, run + 2
        else:
            if not all(map(views.can_be_inside, inside)):
                run += 2
            place[call] = run
        makers.update(dict.fromkeys(call.made, call))
        for buffer in {ref.buffer for ref in call.refs}:
            readers[buffer].append(call)

    def made_bytes(call: Call) -> int:
        return sum(map(nbytes, call.made))

    def hoist(call: Call) -> None:
        """Up to the run that makes its last input, if that input then need not be in memory."""
        made_here = [ref for ref in call.refs if ref.buffer in makers]
        target = max((place[makers[ref.buffer]] for ref in made_here), default=1)
        there = [ref for ref in made_here if place[makers[ref.buffer]] == target]
        if target % 2 or not all(map(views.can_be_inside, there)):
            return
        spared = {ref.buffer for ref in there if readers[ref.buffer] == [call]} - lasting
        if sum(map(nbytes, spared)) >= made_bytes(call):
            place[call] = target

    def sink(call: Call) -> None:
        """Down to the run of its first reader."""
        later = [each for buffer in call.made for each in readers[buffer]]
        target = min((place[each] for each in later), default=1)
        refs = (ref for each in later if place[each] == target for ref in each.refs)
        if target % 2 or not all(views.can_be_inside(r) for r in refs if r.buffer in call.made):
            return
        held_longer = (
            buffer
            for buffer in {ref.buffer for ref in call.refs}
            if buffer.source is None and max(place[each] for each in readers[buffer]) < target
        )
        if sum(map(nbytes, held_longer)) <= _SLACK * made_bytes(call):
            place[call] = target

    movable = [call for call in calls if call in fusible]
    for call in movable:
        hoist(call)
    for call in reversed(movable):
        sink(call)
    return place


_SLACK = 1.125  # for the statistics and weights that a call reads beside its input
