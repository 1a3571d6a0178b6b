"""The forms of a prepared step that have tile loops."""

import weakref
from collections.abc import Iterable
from dataclasses import replace

from ..costs.table import Table
from ..ir import Step
from ..ir.splitting import EDITION
from ..passes import pipeline, tiles
from ..passes.tiles import Tiling
from .prepared import Prepared

_MOST_KEPT = 8  # for one step

# So that later sizes find each ready, with its measurements and its code. None does not suit.
_kept = weakref.WeakKeyDictionary[Prepared, dict[Tiling, Prepared | None]]()


def restated(whole: Prepared, edition: int = EDITION) -> Step:
    """The step in which tiles are looked for."""
    return tiles.restate(pipeline.run(whole.eager, pipeline.BEFORE_TILES), edition)


def with_tiles(whole: Prepared, tiling: Tiling, looped: Step) -> Prepared:
    """`looped` is the step of `whole` as `tiling` gives it, before its tiles have lengths."""
    looped = tiles.with_lengths(looped, tiling.lengths)
    step = pipeline.run(looped, pipeline.SETTLING)
    read = (ref.buffer.source for call in whole.step.backward for ref in call.refs)
    return replace(
        whole,
        table=whole.table_for(step),
        tiling=tiling,
        looped=looped,
        tile_shapes=(Table(step, abstract=True), whole.shapes),
        watched=frozenset(source for source in read if source is not None),
    )


def suited(whole: Prepared, tilings: Iterable[Tiling]) -> list[Prepared]:
    """The step with each of `tilings`, but for those that are for another graph."""
    found, kept = [], _kept.setdefault(whole, {})
    for tiling in tilings:
        if tiling not in kept:
            try:
                looped = tiles.apply(restated(whole, tiling.edition), tiling)
                keep(whole, with_tiles(whole, tiling, looped))
            except tiles.UnsuitedError:
                kept[tiling] = None
        found.append(kept[tiling])
    return [each for each in found if each is not None]


def keep(whole: Prepared, tiled: Prepared) -> Prepared:
    assert tiled.tiling is not None
    kept = _kept.setdefault(whole, {})
    kept[tiled.tiling] = tiled
    for old in list(kept)[:-_MOST_KEPT]:
        del kept[old]
    return tiled
