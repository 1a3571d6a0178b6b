"""Grow a band: the calls, in forward and backward, that wide buffers join along one axis."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from ...ir import Buffer, Call, Dim, Layout, Ref, Step, operators
from ...ir.descriptions import describe
from ...ir.loops import Window
from ...ir.splitting import EDITION, Split
from . import axes
from .axes import Cut, Place


class Part(NamedTuple):
    """How a call is cut. `window` is that of its inputs, and `written` that of its outputs. Where
    it joins its inputs, each has its own among `joined`."""

    split: Split
    laps: Dim
    window: Window
    written: Window
    joined: tuple[Window, ...] = ()

    def of_input(self, index: int) -> Place | None:
        dim = self.split.inputs[index]
        window = self.joined[index] if self.joined else self.window
        return None if dim is None else Place(dim, self.laps, window)

    def of_output(self, index: int) -> Place | None:
        dim = self.split.outputs[index]
        return None if dim is None else Place(dim, self.laps, self.written)


class Web:
    """Who makes and who reads each buffer of a step, and how each call can be split."""

    def __init__(self, step: Step, edition: int = EDITION) -> None:
        self._edition = edition
        self.step, self.calls = step, (*step.forward, *step.backward)
        self.makers = {b: call for call in self.calls for b in call.made if b.source is None}
        self.buffers = list(self.makers)
        self.readers: dict[Buffer, list[Call]] = defaultdict(list)
        self._touching: dict[int, set[Call]] = defaultdict(set)
        for call in self.calls:
            for buffer in dict.fromkeys(ref.buffer for ref in call.refs):
                self.readers[buffer].append(call)
                if buffer.source in step.volatile:
                    self._touching[buffer.source].add(call)
        self._splits: dict[Call, list[Split]] = {}

    def splits(self, call: Call) -> list[Split]:
        if call not in self._splits:
            rule = describe(call.op).splits
            found = rule(call) if rule and self._may_move(call) else ()
            self._splits[call] = [each for each in found if each.edition <= self._edition]
        return self._splits[call]

    def _may_move(self, call: Call) -> bool:
        """A loop runs its calls later than eager does, and again in backward."""
        statistics = operators.statistics_of(call)
        others = [ref.buffer for ref in call.refs if ref not in statistics]
        return (
            bool(call.made)
            and not any(buffer.source in self.step.volatile for buffer in others)
            and not any(old.source is not None and old in others for old, _ in call.writes)
            and all(self._touching[ref.buffer.source] <= {call} for ref in statistics)  # type: ignore[index]
            and not any(each.layout.dtype.is_complex for each in (*call.refs, *map(Ref, call.made)))
            and all(buffer.layout.device == call.device for buffer in call.made)
            and all(ref.layout.device == call.device or not ref.layout.shape for ref in call.refs)
        )

    def layouts(self, buffer: Buffer) -> list[Layout]:
        """Its own, and then that of each view that leads to what a call reads of it."""
        refs = (ref for call in self.readers[buffer] for ref in call.refs if ref.buffer is buffer)
        return [buffer.layout, *(view.layout for ref in refs for view in ref.views)]


@dataclass
class Band:
    """The calls that are tiled together along one axis.

    `cuts` has each buffer that a member makes in parts or edits. The `wide` ones never exist whole
    unless they are results: every call that reads one is a member, and reads its own tile.
    """

    window: Window
    members: dict[Call, Part] = field(default_factory=dict)
    cuts: dict[Buffer, Cut] = field(default_factory=dict)
    wide: dict[Buffer, None] = field(default_factory=dict)
    refused: dict[Buffer, None] = field(default_factory=dict)

    def reads_tile(self, call: Call, index: int) -> bool:
        """Whether a member needs, of one of its `refs`, only the tile that is at hand."""
        return self.is_at_hand(call.refs[index], self.members[call].of_input(index))

    def is_at_hand(self, ref: Ref, place: Place | None) -> bool:
        return place is not None and place == axes.place_of(ref, self.cuts.get(ref.buffer))

    def join(self, web: Web, call: Call) -> bool:
        """Take in a call that reads what a member makes, if it can be cut as that is."""
        for index, ref in enumerate(call.refs):
            place = axes.place_of(ref, self.cuts.get(ref.buffer))
            if place and (part := self._part(web, call, place, input_at=index)):
                self.add(call, part)
                return True
        return False

    def widen(self, web: Web, buffer: Buffer, cut: Cut, taken: set[Call]) -> list[Call] | None:
        """Make `buffer` wide, and give the new members. Nothing changes if it cannot be."""
        maker, parts = web.makers[buffer], {}
        if not (axes.is_whole(buffer.layout, cut) and axes.covers(self.window, cut.window)):
            return None
        for call in maker, *web.readers[buffer]:
            part = self.members.get(call)
            for input_at, output_at, ref in _uses(call, buffer):
                if call in taken or (place := axes.place_of(ref, cut)) is None:
                    return None
                part = part or self._part(web, call, place, input_at, output_at)
                if part is None:
                    return None
                found = part.of_input(input_at) if output_at is None else part.of_output(output_at)
                if found != place:
                    return None
            assert part is not None
            if call not in self.members:
                parts[call] = part
            if any(each is buffer and c != cut for each, c in cuts_of(call, part).items()):
                return None
        self.wide[buffer] = None
        for call, part in parts.items():
            self.add(call, part)
        return list(parts)

    def add(self, call: Call, part: Part) -> None:
        self.members[call] = part
        made = set(call.made)
        self.cuts.update((b, cut) for b, cut in cuts_of(call, part).items() if b in made and cut)

    def _part(
        self, web: Web, call: Call, place: Place, input_at: int = 0, output_at: int | None = None
    ) -> Part | None:
        fitting = (
            self.fit(call, split, place, input_at if output_at is None else None)
            for split in web.splits(call)
            if place.dim
            == (split.inputs[input_at] if output_at is None else split.outputs[output_at])
        )
        return next(filter(None, fitting), None)

    def fit(self, call: Call, split: Split, place: Place, input_at: int | None) -> Part | None:
        """How `split` cuts a call, given where that input, or else an output, has the axis."""
        part: Part | None = Part(split, place.laps, place.window, place.window)
        if split.start_at is not None:
            part = _padded(call, split, place, is_output=input_at is None)
        elif split.joins:
            part = _joined(call, split, place, input_at)
        return part if part and self._is_sound(call, part) else None

    def _is_sound(self, call: Call, part: Part) -> bool:
        split, cuts = part.split, cuts_of(call, part)
        places = ((ref.layout, part.of_input(index)) for index, ref in enumerate(call.refs))
        rows = axes.plain(part.laps * axes.extent(part.window))
        sums = (b for (b, _), dim in zip(call.outputs, split.outputs, strict=True) if dim is None)
        return (
            all(cut and axes.covers(self.window, cut.window) for cut in cuts.values())
            and all(not place or axes.run_of(each, place) is not None for each, place in places)
            and all(axes.is_packed(each.layout) for each in sums)
            and (not split.is_strict or part.window == self.window)
            and (split.count_at is None or bool(axes.quotient(call.args[split.count_at], rows)))
        )


def cuts_of(call: Call, part: Part) -> dict[Buffer, Cut | None]:
    """The axis in each buffer that a call makes in parts or edits, or None if there is none."""
    found = {}
    for index, (buffer, _) in enumerate(call.outputs):
        if place := part.of_output(index):
            found[buffer] = axes.cut_behind(Ref(buffer), place)
    for before, after in call.writes:
        if before.source is None:
            uses = [i for i, ref in enumerate(call.refs) if ref.buffer is before]
            place = part.of_input(uses[0])
            cut = place and axes.cut_behind(call.refs[uses[0]], place)
            agrees = all(axes.place_of(call.refs[i], cut) == part.of_input(i) for i in uses)
            found[before] = found[after] = cut if agrees else None
    return found


def _uses(call: Call, buffer: Buffer) -> Iterator[tuple[int, int | None, Ref]]:
    """Each input or output at which a call meets `buffer`, or the version that it edits into it."""
    versions = [buffer, *(before for before, after in call.writes if after is buffer)]
    for index, ref in enumerate(call.refs):
        if ref.buffer in versions:
            yield index, None, ref
    for index, (made, _) in enumerate(call.outputs):
        if made is buffer:
            yield 0, index, Ref(buffer)


def _padded(call: Call, split: Split, place: Place, is_output: bool) -> Part | None:
    """For a call that sets its input into a longer output."""
    assert split.start_at is not None
    inner, outer = (each.layout.shape[place.dim] for each in (call.refs[0], call.made[0]))
    start = call.args[split.start_at]
    start = start + outer if isinstance(start, int) and start < 0 else start
    is_plain = axes.extent(place.window) == axes.plain(outer if is_output else inner)
    if not (is_plain and axes.at_least(start, 0) and axes.at_least(outer, start + inner)):
        return None
    if is_output:
        return Part(split, 1, axes.moved(place.window, start, inner), place.window)
    return Part(split, 1, place.window, axes.moved(place.window, -start, outer))


def _joined(call: Call, split: Split, place: Place, input_at: int | None) -> Part | None:
    lengths = [ref.layout.shape[place.dim] for ref in call.refs]
    starts = [0, *accumulate(lengths)]
    start, length = (0, starts[-1]) if input_at is None else (starts[input_at], lengths[input_at])
    if axes.extent(place.window) != axes.plain(length):
        return None
    whole = axes.moved(place.window, -start, starts[-1])
    return Part(split, 1, whole, whole, tuple(map(partial(axes.moved, whole), starts, lengths)))


def grow(
    web: Web, seed: Buffer, view: int, dim: int, is_wide: Callable[[Buffer], bool], taken: set[Call]
) -> Band:
    """From a dimension of one of the `layouts` of `seed`, through all the wide buffers it can."""
    layout = web.layouts(seed)[view]
    band = Band(Window(0, axes.plain(layout.shape[dim])))
    if layout.stride[dim] == 0:
        return band
    pending: deque[tuple[Buffer, Cut | None]] = deque()
    pending.append((seed, Cut(axes.plain(layout.stride[dim]), band.window)))
    while pending:
        buffer, cut = pending.popleft()
        if buffer in band.wide or buffer not in web.makers or not is_wide(buffer):
            continue
        if cut is None or (joined := band.widen(web, buffer, cut, taken)) is None:
            band.refused[buffer] = None
            continue
        for call in joined:
            part = band.members[call]
            for index, ref in enumerate(call.refs):
                if is_wide(ref.buffer) and ref.buffer not in band.wide:
                    place = part.of_input(index)
                    pending.append((ref.buffer, place and axes.cut_behind(ref, place)))
            pending.extend((each, band.cuts.get(each)) for each in call.made)
    return band
