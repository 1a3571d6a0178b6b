"""The peak of a schedule from shapes alone, quickly enough to ask for at every new input size.

A step has thousands of buffers but only a few dozen expressions for their sizes. So what a schedule
holds during each run is counted once, by expression, and a new size takes one matrix product.
"""

import weakref

import numpy as np

from ..costs.table import Table
from ..ir.sizes import Sizes
from ..solvers import Schedule
from ..solvers.problem import FETCH, transfer_at
from .prepared import Prepared

SURELY_OVER = 1.25
"""Bytes from shapes alone can be a little high, where a fake tensor is larger than the real one."""

_MOST_KEPT = 16  # for one step


class _Footprint:
    """How many buffers of each size a schedule holds during each run."""

    def __init__(self, table: Table, schedule: Schedule) -> None:
        counted = (each for each in table.buffers if each.layout.device.type == table.device.type)
        self._expressions = list(dict.fromkeys(each.nbytes for each in counted))
        places = {expression: place for place, expression in enumerate(self._expressions)}
        changes = np.zeros((len(schedule) + 1, len(places)), np.int64)

        def count(position: int, buffer: int, change: int) -> None:
            if (found := table.buffers[buffer]).layout.device.type == table.device.type:
                changes[position, places[found.nbytes]] += change

        for position, (index, dying) in enumerate(
            zip(schedule, table.frees(schedule), strict=True)
        ):
            made: tuple[int, ...] = ()
            overwritten = made
            if (transfer := transfer_at(index, len(table.outline))) is None:
                made, overwritten = table.outline[index].outputs, table.outline[index].overwrites
            elif transfer.kind == FETCH:
                made = (transfer.buffer,)
            for buffer in made:
                count(position, buffer, 1)
            for buffer in map(table.index.__getitem__, dying):
                count(position if buffer in overwritten else position + 1, buffer, -1)
        self._held = changes.cumsum(axis=0)

    def peak_bytes(self, sizes: Sizes) -> int:
        return int((self._held @ np.array(list(map(sizes, self._expressions)), np.int64)).max())


_known = weakref.WeakKeyDictionary[Table, dict[Schedule, _Footprint]]()


def peak_bytes(table: Table, schedule: Schedule, sizes: Sizes) -> int:
    """No kernel is run, so this leaves out workspace and the allocator's rounding."""
    known = _known.setdefault(table, {})
    if schedule not in known:
        known[schedule] = _Footprint(table, schedule)
        for old in list(known)[:-_MOST_KEPT]:
            del known[old]
    return known[schedule].peak_bytes(sizes)


def is_in_reach(prepared: Prepared, sizes: Sizes, budget: int) -> bool:
    """Whether some schedule may fit. If none can, the step is not even measured, since one of its
    operators may not fit the device."""
    plain = tuple(range(len(prepared.step.calls)))
    if sizes.symbols and peak_bytes(prepared.table, plain, sizes) <= budget:
        return True  # far quicker than finding the floor
    return prepared.floor_bytes(sizes) <= SURELY_OVER * budget
