"""When each buffer of a layer's step dies if nothing is rerun, and how much is held meanwhile.

A layer's step has a gradient for each use of a source, and those are handed over in their order.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from ..ir import Buffer, Call, Step
from ..ir.sizes import Sizes

_SMALL_SHARE = 256  # one part in this many


class Lifetimes:
    """The lifetimes of a step's buffers, as positions in its calls.

    `uses` has the source of each gradient. Autocast makes the `casts`, and holds them all through
    forward. We ask for them before forward begins, where eager does so as it goes.

    Attributes:
        turn: The position of the boundary between forward and backward.
        handed: For each use, the position after which its gradient is handed over.
        last: For each buffer, the position after which the code lets go of it.
        saved: What backward reads of all that forward makes and is passed.
    """

    def __init__(
        self, step: Step, uses: Sequence[int], casts: Collection[Buffer], is_eager: bool = False
    ) -> None:
        self.step, self.uses, self.casts, self._is_eager = step, uses, casts, is_eager
        self.turn = turn = len(step.forward)
        self.first = {each: place for place, call in enumerate(step.calls) for each in call.made}
        self.last = dict(self.first)
        for place, call in enumerate(step.calls):
            self.last.update((ref.buffer, place) for ref in call.refs)
        buffers = [getattr(step.gradients.get(use), "buffer", None) for use in range(len(uses))]
        self.handed = list(accumulate((max(self.first.get(b, 0), turn) for b in buffers), max))  # type: ignore[arg-type]
        for use, ref in step.gradients.items():
            self.last[ref.buffer] = max(self.last.get(ref.buffer, 0), self.handed[use])
        self.saved = [
            buffer
            for buffer, last in self.last.items()
            if self.first.get(buffer, 0) < turn < last + (buffer in buffers)
            and (buffer.source is None or buffer.source < step.inputs)
        ]
        self._others = {*self.saved, *step.tangents.values(), *step.results, *casts}

    def may_overwrite(self, buffer: Buffer, place: int) -> bool:
        """Backward leaves alone what it is given, since a hook or a retained graph may hold it."""
        return self.last[buffer] == place and buffer not in self._others

    def overwritten(self, call: Call, place: int) -> list[Buffer]:
        """The buffers whose storage the call at `place` takes over."""
        if self._is_eager and call.writes:
            return call.overwrites
        return [each for each in call.overwrites if self.may_overwrite(each, place)]

    @cached_property
    def _counts(self) -> tuple[list[object], np.ndarray]:
        """The distinct sizes, and how many buffers of each are held during each call."""
        step, ends = self.step, dict(self.last)
        for place, call in enumerate(step.calls):
            ends.update(dict.fromkeys(self.overwritten(call, place), place - 1))
        made = [each for each in self.first if each.source is None]
        made = [each for each in made if each.layout.device.type == "cuda"] or made
        columns = {size: n for n, size in enumerate(dict.fromkeys(each.nbytes for each in made))}
        changes = np.zeros((len(step.calls) + 1, len(columns)), np.int64)
        for buffer in made:
            start, end = self.first[buffer], ends[buffer]
            if buffer in self.casts:
                start, end = start if self._is_eager else 0, max(end, self.turn)
            changes[start, columns[buffer.nbytes]] += 1
            changes[end + 1, columns[buffer.nbytes]] -= 1
        return list(columns), changes.cumsum(axis=0)

    def _memory(self, sizes: Sizes) -> list[int]:
        expressions, counts = self._counts
        return (counts @ np.array(list(map(sizes, expressions)), np.int64)).tolist()

    def peaks(self, sizes: Sizes) -> tuple[int, int]:
        """The bytes of forward and of backward, if each gradient is handed over at once."""
        memory = self._memory(sizes)
        return max(memory[: self.turn], default=0), max(memory[self.turn :])

    def pieces(self, sizes: Sizes, eager: "Lifetimes") -> list[int]:
        """How many gradients to hand over together, piece by piece, since each piece costs the
        host an autograd node.

        Kernels take workspace that we know nothing of. So gradients wait only in what we hold less
        than `eager` at the same call, and away from its peak in a small share of that as well.
        """
        step, ours, theirs = self.step, self._memory(sizes), eager._memory(sizes)
        peak = max(theirs[eager.turn :])
        room = dict.fromkeys(range(len(ours)), peak)
        for place, call in enumerate(step.backward, self.turn + 1):
            if call.made and call.made[0] in eager.first:
                limit = theirs[eager.first[call.made[0]]] + peak // _SMALL_SHARE
                room[place] = min(limit, peak) - ours[place]
        counts, waiting = [1], set[Buffer]()
        for use, (start, end) in enumerate(pairwise(self.handed)):
            if use in step.gradients:
                waiting.add(step.gradients[use].buffer)
            held = sum(sizes(each.nbytes) for each in waiting if self.last[each] < end)
            if held and any(room[place] < held for place in range(start + 1, end + 1)):
                counts.append(0)
                waiting.clear()
            counts[-1] += 1
        return counts
