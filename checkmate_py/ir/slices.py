"""Add a slice's gradient to the whole, to the bits of padding it with zeros first."""

from torch import Tensor


def positions(size: int, *place: int) -> range:
    """What an index, or a start, an end and a step, pick from an axis of `size` elements."""
    if len(place) == 1:
        return range(place[0] % size, place[0] % size + 1)
    return range(size)[slice(*place)]


# Stored plans know a call by its name, and this one stands in for torch's `add_`.
def add_(whole: Tensor, part: Tensor, axis: int, *place: int) -> Tensor:
    """Add `part` at `place` along `axis`, and zero to all the rest, which clears each -0.0."""
    rows = whole.movedim(axis, 0)
    start, stop, step = (inside := positions(len(rows), *place)).start, inside.stop, inside.step
    between = [slice(first, stop, step) for first in range(start + 1, min(start + step, stop))]
    for outside in slice(start), *between, slice(max(start, stop), None):
        rows[outside].add_(0)
    rows[start:stop:step].add_(part if len(place) == 1 else part.movedim(axis, 0))
    return whole
