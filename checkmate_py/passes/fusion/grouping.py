"""Replace runs of memory-bound calls by groups, before the solver sees them.

In forward a group has one large result, so that the solver can rerun each such value alone. In
backward, which is never rerun, all that is connected within a run is one group.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from networkx.utils import UnionFind

from ...ir import Buffer, Call, Step, loops, written_sources
from ...ir.sizes import Sizes
from ..shrink import drop_unused, readers_of
from . import bodies, members, runs, views
from .inlining import Copies, inlined
from .runs import Measure

_SMALL = 8  # times smaller than the largest tensor beside it
_MOST_CALLS = 96  # in one group, which bounds the time that it takes to compile


def group(step: Step, sizes: Sizes) -> Step:
    """`sizes` only guide the choice. The result holds at all sizes."""
    nbytes = sizes.nbytes
    fusible, readers = _fusible(step), readers_of(step)
    lasting = step.results | step.marked
    read_by_backward = {ref.buffer for call in step.backward for ref in call.refs}
    place = runs.places(step.forward, fusible, lasting | read_by_backward, nbytes)
    copies = Copies({buffer.source for buffer in read_by_backward}, nbytes)
    makers = {
        call.made[0]: call
        for call in step.forward
        if call in fusible and members.is_repeatable_inline(call) and copies.can_serve(call)
    }
    solid = {buffer for buffer in makers if _is_solid(readers[buffer], fusible, place)}
    order = {call: index for index, call in enumerate(step.forward)}

    def with_reruns(calls: list[Call]) -> list[Call]:
        found = inlined(calls, makers, solid, nbytes) if calls[0] in fusible else ()
        return [*map(copies.served, sorted(found, key=order.__getitem__)), *calls]

    gradients = {buffer for call in step.backward for buffer in call.made if buffer.source is None}

    def spent(calls: list[Call]) -> set[Buffer]:
        read = gradients.intersection(ref.buffer for call in calls for ref in call.refs) - lasting
        return {buffer for buffer in read if set(calls).issuperset(readers[buffer])}

    late = runs.places(step.backward, fusible, lasting, nbytes)
    backward = (
        bodies.joined(
            with_reruns(calls), _needed(calls, readers, lasting), step.symbols, spent(calls)
        )
        for calls in _connected(step.backward, late, nbytes)
    )
    step = replace(step, backward=tuple(call for calls in backward for call in calls))
    step = drop_unused(step)
    readers = readers_of(step)
    forward = (
        bodies.joined(calls, _needed(calls, readers, lasting), step.symbols)
        for calls in _trees(step.forward, place, readers, lasting, nbytes)
    )
    return replace(step, forward=(*(call for calls in forward for call in calls), *copies.calls))


def group_body(body: Step, sizes: Sizes) -> Step:
    """The same for the body of a tile loop, in which nothing is rerun."""
    place = runs.places(body.forward, _fusible(body), set(), sizes.nbytes)
    readers = readers_of(body)
    forward = (
        bodies.joined(calls, _needed(calls, readers, set()), body.symbols)
        for calls in _connected(body.forward, place, sizes.nbytes)
    )
    return replace(body, forward=tuple(call for calls in forward for call in calls))


def _fusible(step: Step) -> set[Call]:
    """A member may be moved, so it must not read what changes under it."""
    changing = step.volatile | written_sources(step.calls)
    passed_on = {call.args[0].buffer for call in step.calls if call.op is loops.padded}
    return {
        call
        for call in filter(members.is_fusible, step.calls)
        if not any(ref.buffer.source in changing or ref.buffer in passed_on for ref in call.refs)
    }


def _is_solid(readers: Sequence[Call], fusible: Set[Call], place: Mapping[Call, int]) -> bool:
    in_forward = {place[each] for each in readers if each in place}
    return len(in_forward) > 1 or any(each not in fusible for each in readers)


def _needed(
    calls: Sequence[Call], readers: Mapping[Buffer, list[Call]], lasting: Set[Buffer]
) -> list[Buffer]:
    """What `calls` make for others."""
    made, inside = (buffer for call in calls for buffer in call.made), set(calls)
    return [each for each in made if each in lasting or not inside.issuperset(readers[each])]


def _by_place(calls: Sequence[Call], place: Mapping[Call, int]) -> Iterator[list[Call]]:
    found = defaultdict(list)
    for call in calls:
        found[place[call]].append(call)
    for _, run in sorted(found.items()):
        yield from (run[at : at + _MOST_CALLS] for at in range(0, len(run), _MOST_CALLS))


def _largest(call: Call, nbytes: Measure) -> int:
    return max(map(nbytes, [*call.made, *(ref.buffer for ref in call.refs)]), default=0)


def _connected(
    calls: Sequence[Call], place: Mapping[Call, int], nbytes: Measure
) -> Iterator[list[Call]]:
    """The calls of a run that feed each other, or that read the same large buffer."""
    for run in _by_place(calls, place):
        if len(run) == 1:
            yield run
            continue
        joined, first = UnionFind(run), dict[Buffer, Call]()
        for call in run:
            for buffer in (ref.buffer for ref in call.refs):
                is_large = _SMALL * nbytes(buffer) > _largest(call, nbytes)
                if buffer in first and (is_large or buffer in first[buffer].made):
                    joined.union(first[buffer], call)
                elif is_large:
                    first[buffer] = call
            first.update(dict.fromkeys(call.made, call))
        parts = defaultdict(list)
        for call in run:
            parts[joined[call]].append(call)
        yield from parts.values()


def _trees(
    calls: Sequence[Call],
    place: Mapping[Call, int],
    readers: Mapping[Buffer, list[Call]],
    lasting: Set[Buffer],
    nbytes: Measure,
) -> Iterator[list[Call]]:
    """A call joins the one group of its run that reads it, unless others need a large result."""
    for run in _by_place(calls, place):
        roots: dict[Call, Call] = {}
        for call in reversed(run):
            later = [each for buffer in call.made for each in readers[buffer] if each in place]
            homes = {roots.get(each) for each in later}
            root = homes.pop() if len(homes) == 1 else None
            needed = _needed([call, *later], readers, lasting)
            refs = (ref for each in later for ref in each.refs if ref.buffer in call.made)
            joins = (
                root is not None
                and root.region == call.region
                and (call.rerunnable or not root.rerunnable)
                and all(
                    _SMALL * nbytes(b) <= _largest(root, nbytes) for b in needed if b in call.made
                )
                and all(map(views.can_be_inside, refs))
            )
            roots[call] = root if root and joins else call
        trees = defaultdict(list)
        for call in run:
            trees[roots[call]].append(call)
        yield from (trees[call] for call in run if call in trees)
