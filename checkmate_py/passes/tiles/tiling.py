"""`Tiling`, which says how a step is tiled, and the pass that applies one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import torch

from ...ir import Buffer, Call, Output, Ref, Step, announce, operators
from ...ir.loops import Loop
from ..shrink import each_call, needed_for
from . import early, stages
from .bands import Band, Part, Web, grow
from .bodies import Body, whole_inputs


class UnsuitedError(Exception):
    """A tiling is for another graph."""


class Choice(NamedTuple):
    """One band, by the places of its buffers among those of the step.

    It grows from dimension `dim` of view `view` of `seed`, through the `wide` buffers. The `whole`
    ones among those are then made whole after all.
    """

    seed: int
    view: int
    dim: int
    wide: tuple[int, ...]
    whole: tuple[int, ...] = ()


@dataclass(frozen=True)
class Tiling:
    """Says how a step is tiled. It holds none of its sizes, so it serves the same graph at any.

    Attributes:
        early: The places in backward of the calls that move to forward.
        bands: The bands of the step that results.
        lengths: For each loop, how many rows one tile has.
        edition: That of the rules by which it was found.
    """

    early: tuple[int, ...]
    bands: tuple[Choice, ...]
    lengths: tuple[int, ...] = ()
    edition: int = 0


Settle = Callable[[int, Band, list[list[Call]]], None]
"""Takes the whole buffers out of a band, given its place and its stages in one pass."""


class Assembled(NamedTuple):
    """A step with loops, and for each loop its own calls and those that it repeats."""

    step: Step
    own: dict[Call, Sequence[Call]]
    repeated: dict[Call, Sequence[Call]]


def apply(step: Step, tiling: Tiling) -> Step:
    """The step with loops whose tiles have no length yet. The rules judge every choice anew, so no
    `tiling` can give a wrong step."""
    if tiling.early:
        if (moved := early.moved_to_forward(step, set(tiling.early))) is None:
            raise UnsuitedError
        step = moved
    web, bands = Web(step, tiling.edition), []
    taken: set[Call] = set()
    for seed, view, dim, wide, _ in tiling.bands:
        if max(seed, *wide) >= len(web.buffers):
            raise UnsuitedError
        layouts = web.layouts(web.buffers[seed])
        if view >= len(layouts) or dim >= len(layouts[view].shape):
            raise UnsuitedError
        allowed = {web.buffers[each] for each in wide} - off_limits(step)
        bands.append(grow(web, web.buffers[seed], view, dim, allowed.__contains__, taken))
        taken.update(bands[-1].members)
        if len(bands[-1].wide) != len(wide):
            raise UnsuitedError
    places = {buffer: place for place, buffer in enumerate(web.buffers)}

    def settle(index: int, band: Band, found: list[list[Call]]) -> None:
        whole = set(tiling.bands[index].whole)
        band.wide = {buffer: None for buffer in band.wide if places[buffer] not in whole}

    return assemble(web, bands, settle).step


def off_limits(step: Step) -> set[Buffer]:
    return {*step.marked, *(ref.buffer for ref in step.gradients.values())}


def assemble(web: Web, bands: Sequence[Band], settle: Settle) -> Assembled:
    step, taken = web.step, {call for band in bands for call in band.members}
    passes = list(step.forward), list(step.backward)
    tiled = Assembled(step, {}, {})
    known: dict[Loop, Loop] = {}
    for index, band in enumerate(bands):
        found = []
        for calls in passes:
            stages.absorb(web, band, calls, taken)
            taken.update(band.members)
            found.append(stages.stages(web, band, calls))
            settle(index, band, found[-1])
        groups = [
            (calls, own)
            for calls, staged in zip(passes, found, strict=True)
            for stage in staged
            for own in stages.segments(web, band, stage)
        ]
        runs = [[call for _, call in stages.with_remakes(web, band, own)] for _, own in groups]
        exported = _exported(web, band, [own for _, own in groups], runs)
        for (calls, own), run in zip(groups, runs, strict=True):
            loop = _loop_call(step, band, own, run, exported, known)
            stages.contract(step, calls, own, loop)
            if loop is not None:
                tiled.own[loop], tiled.repeated[loop] = own, list(set(run).difference(own))
    return tiled._replace(step=_finished(step, *passes))


def _exported(
    web: Web, band: Band, groups: list[Sequence[Call]], runs: list[list[Call]]
) -> set[Buffer]:
    """What members make and something needs whole."""
    looped = {call for own in groups for call in own}
    needed = set(web.step.results | web.step.marked)
    for run in runs:
        needed.update(ref.buffer for ref in whole_inputs(band, [(c, band.members[c]) for c in run]))
    made = (buffer for call in looped for buffer in call.made if buffer.source is None)
    return {b for b in made if b in needed or not looped.issuperset(web.readers[b])}


def _loop_call(
    step: Step,
    band: Band,
    own: Sequence[Call],
    run: list[Call],
    exported: set[Buffer],
    known: dict[Loop, Loop],
) -> Call | None:
    """None if later loops make all that they need of it. Only its first run moves statistics."""
    made = [buffer for call in own for buffer in call.made if buffer in exported]
    moving = {call for call in own if operators.statistics_of(call)}
    kept = needed_for(run, moving.__contains__, made)
    regions = {call.region for call in own}

    def form(moves: set[Call]) -> Call:
        runs = [_form(call, band.members[call], call in moves) for call in kept]
        body = Body(step, band, runs, made)
        loop = body.loop
        return Call(
            known.setdefault(loop, loop),
            (0, list(step.symbols), *body.inputs),
            outputs=tuple(Output(buffer, (place,)) for place, buffer in enumerate(made)),
            writes=tuple(w for call in own if call in moves for w in call.writes),
            scope=_common_scope(call.scope for call in own),
            region=own[0].region if len(regions) == 1 else None,
        )

    if not kept:
        return None
    return replace(form(set()), first=form(moving)) if moving else form(set())


def _form(call: Call, part: Part, moves_statistics: bool) -> tuple[Call, Part]:
    statistics = operators.statistics_of(call)
    if moves_statistics or not statistics:
        return call, part
    op, args = operators.rerun_form(call)
    dims = zip(call.refs, part.split.inputs, strict=True)
    split = part.split._replace(inputs=tuple(dim for ref, dim in dims if ref not in statistics))
    return replace(call, op=op, args=args, writes=()), part._replace(split=split)


def _common_scope(scopes: Iterable[str]) -> str:
    """The innermost submodule that holds all the calls which are in one."""
    paths = [scope.split(".") for scope in scopes if scope]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join([names[0] for names in shared] or next(iter(paths), []))


def _finished(step: Step, forward: list[Call], backward: list[Call]) -> Step:
    """The user may edit an output that eager's backward does not read, so a loop reads a copy."""
    editable = {ref.buffer for ref in step.outputs if ref.buffer.source is None}
    editable -= {ref.buffer for call in step.backward for ref in call.refs}
    read = dict.fromkeys(ref.buffer for call in backward for ref in call.refs)
    copies = {each: replace(each) for each in read if each in editable}
    clone = torch.ops.aten.clone.default
    forward = forward + [Call(clone, (Ref(a),), {}, (Output(b),)) for a, b in copies.items()]
    step = replace(
        step, forward=tuple(forward), backward=tuple(c.reading(copies) for c in backward)
    )
    marker = Call(announce, (), rerunnable=False)
    return each_call(step, lambda c: [replace(marker, scope=c.scope), c] if c.first else [c])


def loops_of(step: Step) -> list[Call]:
    return [call for call in step.calls if isinstance(call.op, Loop) and not call.repeats]


def with_lengths(step: Step, lengths: Sequence[int]) -> Step:
    calls = loops_of(step)
    if len(calls) != len(lengths) or 0 in lengths:
        raise UnsuitedError
    given = dict(zip(calls, lengths, strict=True))

    def sized(call: Call, length: int) -> Call:
        first = call.first and sized(call.first, length)
        return replace(call, args=(length, *call.args[1:]), first=first)

    return each_call(step, lambda call: [sized(call, given[call]) if call in given else call])
