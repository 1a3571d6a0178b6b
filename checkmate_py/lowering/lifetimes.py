"""When each buffer of a layer's step dies if nothing is rerun, and how much is held meanwhile.

A layer's step has a gradient for each use of a source, and those are handed over in their order.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..ir import Buffer, Call, Dim, Step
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
        ready = [max(self.first.get(each, 0), turn) for each in buffers]  # type: ignore[arg-type]
        # A hook may step a weight as soon as its last gradient has been handed over.
        for source, use in {source: use for use, source in enumerate(uses)}.items():
            if source >= step.inputs:
                ready[use] = max(ready[use], self.last.get(step.sources[source], 0))
        self.handed = list(accumulate(ready, max))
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

    def spans(self) -> dict[Buffer, range]:
        """The calls during which each counted buffer is held, if no gradient waits."""
        ends, found = dict(self.last), {}
        for place, call in enumerate(self.step.calls):
            ends.update(dict.fromkeys(self.overwritten(call, place), place - 1))
        for buffer in self.counted():
            start, end = self.first[buffer], ends[buffer]
            if buffer in self.casts:
                start, end = start if self._is_eager else 0, max(end, self.turn)
            found[buffer] = range(start, end + 1)
        return found

    def counts(self, columns: dict[Dim, int]) -> np.ndarray:
        """How many buffers of each size are held during each call."""
        changes = np.zeros((len(self.step.calls) + 1, len(columns)), np.int64)
        for buffer, span in self.spans().items():
            changes[span.start, columns[buffer.nbytes]] += 1
            changes[span.stop, columns[buffer.nbytes]] -= 1
        return changes.cumsum(axis=0)[:-1]

    def memory(self, spans: Mapping[Buffer, range], nbytes: Callable[[Buffer], int]) -> list[int]:
        """What is held during each call, if buffers last so."""
        changes = [0] * (len(self.step.calls) + 1)
        for buffer, span in spans.items():
            changes[span.start] += nbytes(buffer)
            changes[span.stop] -= nbytes(buffer)
        return list(accumulate(changes[:-1]))

    def least_bytes(self, nodes: Iterable[range], sizes: Sizes) -> int:
        """What autograd holds in its fullest node, however much is dropped and made again. A node
        has all that it saved, its incoming gradients and its temporaries until it ends."""
        calls, gradients = self.step.calls, {ref.buffer for ref in self.step.gradients.values()}
        spans = self.spans()
        own = {b: span for b, span in spans.items() if span.start > self.turn}
        own |= {b: range(own[b].start, own[b].start + 1) for b in gradients & own.keys()}
        held, least = self.memory(own, lambda buffer: sizes(buffer.nbytes)), 0
        for node in nodes:
            places = range(self.turn + 1 + node.start, self.turn + 1 + node.stop)
            read = {ref.buffer for place in places for ref in calls[place].refs} & spans.keys()
            for place in places:
                older = [b for b in read if self.turn != self.first[b] < place]
                extra = sum(sizes(b.nbytes) for b in older if place not in own.get(b, ()))
                least = max(least, held[place] + extra)
        return least

    def counted(self) -> list[Buffer]:
        """A budget counts the accelerator's memory, if there is one."""
        made = [each for each in self.first if each.source is None]
        return [each for each in made if each.layout.device.type == "cuda"] or made


class Comparison:
    """Compares what a layer's code holds with what eager does, quickly and at any size."""

    def __init__(self, ours: Lifetimes, eager: Lifetimes) -> None:
        step, self._turns = ours.step, (ours.turn, eager.turn)
        buffers = *ours.counted(), *eager.counted()
        self._sizes = list(dict.fromkeys(each.nbytes for each in buffers))
        columns = {size: column for column, size in enumerate(self._sizes)}
        self._ours, self._eager = ours.counts(columns), eager.counts(columns)
        made = (call.made[0] if call.made else None for call in step.calls)
        self._peers = np.array([eager.first.get(each, eager.turn) for each in made])  # type: ignore[arg-type]
        self._handed = ours.handed
        self._gradients = {
            use: (columns[ref.buffer.nbytes], ours.last[ref.buffer])
            for use, ref in step.gradients.items()
            if ref.buffer.nbytes in columns
        }

    def _memory(self, sizes: Sizes) -> tuple[list[int], np.ndarray, np.ndarray]:
        nbytes = list(map(sizes, self._sizes))
        vector = np.array(nbytes, np.int64)
        return nbytes, self._ours @ vector, self._eager @ vector

    def eagers_peak_if_within(self, sizes: Sizes) -> int | None:
        """None if the peak of our forward, or that of our backward, is higher than eager's."""
        (_, ours, eager), (turn, its_turn) = self._memory(sizes), self._turns
        is_lower = ours[:turn].max(initial=0) <= eager[:its_turn].max(initial=0)
        is_lower = is_lower and ours[turn:].max() <= eager[its_turn:].max()
        return int(eager.max()) if is_lower else None

    def pieces(self, sizes: Sizes) -> list[int]:
        """How many gradients to hand over together, piece by piece, since each piece costs the
        host an autograd node.

        Kernels take workspace that we know nothing of. So gradients wait only in what we hold less
        than eager at the same call, and away from its peak in a small share of that as well.
        """
        nbytes, ours, eager = self._memory(sizes)
        peak = eager[self._turns[1] :].max()
        room = (np.minimum(eager[self._peers] + peak // _SMALL_SHARE, peak) - ours).tolist()
        counts, waiting = [1] if self._handed else [], []
        for use, (start, end) in enumerate(pairwise(self._handed)):
            if use in self._gradients:
                waiting.append(self._gradients[use])
            held = sum(nbytes[column] for column, last in waiting if last < end)
            if held and start < end and min(room[start + 1 : end + 1]) < held:
                counts.append(0)
                waiting.clear()
            counts[-1] += 1
        return counts
