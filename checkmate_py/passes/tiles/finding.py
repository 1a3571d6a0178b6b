"""Find the tilings of a step, from the one that tiles only its largest buffers downwards."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ir import Buffer, Call, Step
from ...ir.sizes import Sizes
from ...ir.splitting import EDITION
from . import early, stages
from .bands import Band, Web, grow
from .tiling import Assembled, Choice, Tiling, assemble, off_limits

_NEXT_LEVEL = 1.45  # each level takes in buffers down to this many times smaller than its largest
_FINE_ENOUGH = 16  # rows, beyond which a longer axis is no better
_OTHER_SEEDS = 3


def tilings(step: Step, sizes: Sizes, least_bytes: int) -> Iterator[tuple[Tiling, Step]]:
    """Each with its step, as `apply` gives it. No buffer under `least_bytes` sets off a level."""
    finder, last = _Finder(step, sizes), None
    width: float = math.inf
    for size in sorted(set(finder.sizes.values()), reverse=True):
        if size < least_bytes:
            return
        if size < width:
            width = size / _NEXT_LEVEL
            bands, tiled = finder.at(width)
            if tiled.own and bands != last:
                last = bands
                yield _with_early_gradients(step, sizes, width, bands, tiled)


def _with_early_gradients(
    step: Step, sizes: Sizes, width: float, bands: tuple[Choice, ...], tiled: Assembled
) -> tuple[Tiling, Step]:
    """Move backward's first loop to forward, if it then has less to make again."""
    backward = set(step.backward)
    own = [calls for calls in tiled.own.values() if calls[0] in backward]
    first = min(own, key=lambda calls: step.backward.index(calls[0]), default=())
    places = early.needed_by(step, set(first))
    if places and (moved := early.moved_to_forward(step, set(places))):
        other_bands, other = _Finder(moved, sizes).at(width)
        if _repeats(other) < _repeats(tiled) and len(other.own) < len(tiled.own):
            return Tiling(places, other_bands, (), EDITION), other.step
    return Tiling((), bands, (), EDITION), tiled.step


def _repeats(tiled: Assembled) -> int:
    return sum(map(len, tiled.repeated.values()))


class _Found(NamedTuple):
    """A band that might be chosen, and where it grew from."""

    merit: tuple[int, ...]
    band: Band
    seed: Buffer
    view: int
    dim: int


class _Finder:
    """Finds a step's best bands. `sizes` has the bytes of each buffer that could be wide."""

    def __init__(self, step: Step, sizes: Sizes) -> None:
        self._web, self._evaluate = Web(step), sizes
        self._weights = _like_weights(self._web)
        web, excluded = self._web, off_limits(step) | self._weights
        self._forward = frozenset(step.forward)
        self._places = {buffer: place for place, buffer in enumerate(web.buffers)}
        self.sizes = {
            buffer: sizes.nbytes(buffer)
            for buffer, maker in web.makers.items()
            if buffer not in excluded
            and web.readers[buffer]
            and all(map(web.splits, (maker, *web.readers[buffer])))
        }

    def at(self, width: float) -> tuple[tuple[Choice, ...], Assembled]:
        """The bands of the buffers that are larger than `width`, the largest first."""
        wide = {buffer for buffer, size in self.sizes.items() if size > width}
        taken: set[Call] = set()
        found: list[_Found] = []
        for seed in sorted(wide, key=lambda each: (-self.sizes[each], self._places[each])):
            while self._web.makers[seed] not in taken and (best := self._best(seed, wide, taken)):
                found.append(best)
                taken.update(best.band.members)
        choices = [
            Choice(self._places[seed], view, dim, tuple(map(self._places.__getitem__, band.wide)))
            for _, band, seed, view, dim in found
        ]

        def settle(index: int, band: Band, staged: list[list[Call]]) -> None:
            whole = stages.settle_whole(self._web, band, staged, self._evaluate)
            places = (*choices[index].whole, *map(self._places.__getitem__, whole))
            choices[index] = choices[index]._replace(whole=places)

        tiled = assemble(self._web, [each.band for each in found], settle)
        return tuple(choices), tiled

    def _best(self, seed: Buffer, wide: set[Buffer], taken: set[Call]) -> _Found | None:
        """Where a band stops, a view may show an axis on which it would go further."""
        best, seeds, tried = None, [seed], {seed}
        covered: set[tuple[Buffer, object, object]] = set()
        while seeds:
            start = seeds.pop()
            for view, layout in enumerate(self._web.layouts(start)):
                for dim, (size, stride) in enumerate(zip(layout.shape, layout.stride, strict=True)):
                    if self._evaluate(size) < 2 or (start, stride, size) in covered:
                        continue
                    band = grow(self._web, start, view, dim, wide.__contains__, taken)
                    covered.add((start, stride, size))
                    if band.wide:
                        cuts = ((each, band.cuts[each]) for each in band.wide)
                        covered.update(
                            (b, c.stride, c.window.stop - c.window.start) for b, c in cuts
                        )
                        new = _Found(self._merit(band), band, start, view, dim)
                        best = new if best is None or new.merit > best.merit else best
            if best and not seeds and len(tried) <= _OTHER_SEEDS:
                others = (
                    b for b in best.band.refused if b not in tried and b not in best.band.wide
                )
                seeds = sorted(others, key=self.sizes.__getitem__)[-1:]
                tried.update(seeds)
        return best

    def _merit(self, band: Band) -> tuple[int, ...]:
        """First what it keeps from existing. Then the least summing in forward, which would round
        all that follows differently. Then the least that each tile goes over anew."""
        summed = repeated = 0
        nbytes = self._evaluate.nbytes
        for call, part in band.members.items():
            inputs = zip(call.refs, part.split.inputs, strict=True)
            sums = sum(nbytes(each) for each, _ in call.outputs if each not in band.cuts)
            if call in self._forward and self._weights.isdisjoint(call.made):
                summed += sums
            repeated += sums + sum(nbytes(ref.buffer) for ref, dim in inputs if dim is None)
        rows = self._evaluate(band.window.stop)
        tiles = min(rows, _FINE_ENOUGH)
        saved = sum(map(self.sizes.__getitem__, band.wide)) * (tiles - 1) // tiles
        return saved, -summed, -repeated, rows


def _like_weights(web: Web) -> set[Buffer]:
    """Casts of weights, and gradients on their way to weights. Cutting these would take the
    products that read them away from the activations."""
    step = web.step
    found = {ref.buffer for source, ref in step.gradients.items() if step.is_weight(source)}
    for buffer in reversed(web.buffers):
        count, readers = math.prod(buffer.layout.shape), web.readers[buffer]
        made = [each for call in readers for each in call.made]
        if made and all(each in found and math.prod(each.layout.shape) == count for each in made):
            found.add(buffer)
    casts = {each for index, each in enumerate(step.sources) if step.is_weight(index)}
    for call in web.calls:
        if call.refs and all(ref.buffer in casts for ref in call.refs):
            casts.update(call.made)
    return found | casts
