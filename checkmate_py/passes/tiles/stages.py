"""Divide a band's calls into loops, and put each loop in the place of its calls."""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate

from ...ir import Buffer, Call, Step, operators
from ...ir.sizes import Sizes
from ..shrink import needed_for
from .bands import Band, Web

# A wide buffer that two loops of one pass need is made twice only if it is this many times larger
# than what goes into and comes out of the first of them.
_WORTH_REMAKING = 2


class _Descent:
    """What has to wait for a loop: all that reads its results, and so on from there."""

    def __init__(self, step: Step) -> None:
        self.inside: set[Buffer] = set()
        self.after: set[Buffer] = set()
        self._volatile, self._has_effects = step.volatile, False

    def waits(self, call: Call) -> bool:
        """Effects keep their order, so once one of them waits, all later ones do."""
        is_ordered = operators.has_effect(call) or any(
            ref.buffer.source in self._volatile for ref in call.refs
        )
        reads = any(ref.buffer in self.inside or ref.buffer in self.after for ref in call.refs)
        if not (reads or (is_ordered and self._has_effects)):
            return False
        self._has_effects |= is_ordered
        self.after.update(call.made)
        return True


def _stretch(calls: Sequence[Call], members: Container[Call]) -> slice:
    places = [index for index, call in enumerate(calls) if call in members]
    return slice(places[0], places[-1] + 1) if places else slice(0, 0)


def absorb(web: Web, band: Band, calls: Sequence[Call], taken: set[Call]) -> None:
    """Take in the narrow calls that lead from one member to another, as a norm's statistics do."""
    for call in needed_for(calls[_stretch(calls, band.members)], band.members.__contains__):
        if call not in band.members and call not in taken:
            band.join(web, call)


def stages(web: Web, band: Band, calls: Sequence[Call]) -> list[list[Call]]:
    """The members, in runs that can go tile by tile: none needs the whole of another's result."""
    found: list[list[Call]] = [[]]
    descent = _Descent(web.step)
    for call in calls[_stretch(calls, band.members)]:
        if call not in band.members:
            descent.waits(call)
            continue
        if any(
            ref.buffer in descent.after
            or (ref.buffer in descent.inside and not band.reads_tile(call, index))
            for index, ref in enumerate(call.refs)
        ):
            descent = _Descent(web.step)
            found.append([])
        found[-1].append(call)
        descent.inside.update(call.made)
    return found if found[0] else []


def with_remakes(web: Web, band: Band, calls: Sequence[Call]) -> Iterator[tuple[int, Call]]:
    """`calls`, each after those that make again the wide buffers it lacks, and with its place."""
    made: set[Buffer] = set()
    for place, call in enumerate(calls):
        pending = [call]
        while pending:
            inputs = (ref.buffer for ref in pending[-1].refs)
            missing = next((b for b in inputs if b in band.wide and b not in made), None)
            if missing is None:
                made.update(pending[-1].made)
                yield place, pending.pop()
            else:
                pending.append(web.makers[missing])


def _spans(web: Web, band: Band, calls: Sequence[Call]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last place at which each buffer with the axis is made or read."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for place, call in with_remakes(web, band, calls):
        for buffer in _on_the_axis(band, call):
            spans[buffer] = spans.get(buffer, (place,))[0], place
    return spans


def _on_the_axis(band: Band, call: Call) -> list[Buffer]:
    read = zip(call.refs, band.members[call].split.inputs, strict=True)
    return [ref.buffer for ref, dim in read if dim is not None] + [
        buffer for buffer in call.made if buffer in band.cuts
    ]


def segments(web: Web, band: Band, stage: Sequence[Call]) -> list[Sequence[Call]]:
    """A stage's loops: one ends wherever no wide buffer is in use, so that each can be rerun
    without the others."""
    changes, touched = [0] * len(stage), set()
    for buffer, (first, last) in _spans(web, band, stage).items():
        if buffer in band.wide:
            changes[first] += 1
            changes[last] -= 1
            touched.add(last)
    ends = [place + 1 for place, count in enumerate(accumulate(changes)) if not count]
    pairs = zip([0, *ends], ends, strict=False)
    return [stage[start:end] for start, end in pairs if end - 1 in touched]


def settle_whole(web: Web, band: Band, found: list[list[Call]], sizes: Sizes) -> list[Buffer]:
    """Choose the wide buffers that should exist whole after all, and take them out of the band.

    These are the stream that runs from block to block. Making it again would need every block
    before, and a loop through many blocks on a short axis would hold too much of each.
    """
    whole: list[Buffer] = []
    later = {call for stage in found for call in stage}
    for stage in found:
        later.difference_update(stage)
        ends = (b for call in stage for b in _on_the_axis(band, call) if b not in band.wide)
        narrow = max(map(sizes.nbytes, ends), default=0)
        passed_on = [
            buffer
            for call in stage
            for buffer in call.made
            if buffer in band.wide
            and sizes.nbytes(buffer) <= _WORTH_REMAKING * narrow
            and not later.isdisjoint(web.readers[buffer])
        ]
        spans = _spans(web, band, stage)
        waists = _waists(band, spans, sizes)
        own = {buffer for call in stage for buffer in call.made}
        for buffer in dict.fromkeys(passed_on + [each for each in waists if each in own]):
            del band.wide[buffer]
            whole.append(buffer)
    return whole


def _waists(band: Band, spans: dict[Buffer, tuple[int, int]], at: Sizes) -> Iterator[Buffer]:
    """The wide buffers that are nearly all that is in use at some place, wherever one row of what
    has gone before is half their size."""
    sizes, rows = {each: at.nbytes(each) for each in spans}, at(band.window.stop)
    starting: dict[int, list[Buffer]] = {}
    for buffer, (first, _) in spans.items():
        starting.setdefault(first, []).append(buffer)
    least = min((size for each, size in sizes.items() if each in band.wide), default=0)
    in_use: list[Buffer] = []
    held = 0
    for place in range(max(starting, default=0)):
        held += sum(sizes[each] for each in starting.get(place, ()) if each in band.wide)
        in_use = [each for each in (*in_use, *starting.get(place, ())) if spans[each][1] > place]
        wide = [each for each in in_use if each in band.wide]
        if not wide:
            held = 0
        elif (
            len(wide) == 1 and sum(map(sizes.__getitem__, in_use)) < 1.5 * least <= 3 * held / rows
        ):
            held = 0
            yield wide[0]


def contract(step: Step, calls: list[Call], members: Sequence[Call], loop: Call | None) -> None:
    """Put `loop` in the place of `members`, and after it what lay between them and must wait."""
    inside, descent = set(members), _Descent(step)
    stretch = _stretch(calls, inside)
    before: list[Call] = []
    after: list[Call] = []
    for call in calls[stretch]:
        if call in inside:
            descent.inside.update(call.made)
        else:
            (after if descent.waits(call) else before).append(call)
    calls[stretch] = [*before, *([loop] if loop else []), *after]
