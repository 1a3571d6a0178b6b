"""Sort what a layer saves into *tiers*, by how little it takes to make each again from the rest.

The first tier is mostly the results of norms and activations. A plan may drop the first few tiers
and keep the others, so a layer need not be kept or rerun as a whole. A *level* is how many tiers
have been dropped.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from ..costs import estimate, rates
from ..costs.kernel import Kernel
from ..costs.memory import block_bytes
from ..costs.rates import Work
from ..ir import Buffer, Call, Ref, Step, operators
from ..ir.loops import Loop
from ..ir.sizes import Sizes
from ..lowering import plain
from ..lowering.lifetimes import Lifetimes
from ..passes import pipeline, rewrite, shrink
from ..passes.shrink import each_call, needed_for

_MOST_TIERS = 3
_LEAST_SHARE = 1 / 12  # of all that is saved, for one tier
_NEXT_TIER = 2.5  # it begins with a tensor that costs this many times more for each byte


class Tier(NamedTuple):
    """Some saved buffers, and the calls that make them, given all other tiers."""

    buffers: list[Buffer]
    calls: list[Call]


class Works(NamedTuple):
    """What forward's kernels do: those that lead to the tensors in no tier, those of each tier,
    and those that lead on to its results."""

    first: list[Work]
    tiers: list[list[Work]]
    last: list[Work]


class Refill:
    """Makes the `wanted` tensors of a layer from the `given` ones, by some of its `calls`.

    Its `code` is that of a forward, whose `casts` are the given tensors.
    """

    def __init__(
        self, step: Step, calls: Collection[Call], given: list[Buffer], wanted: Iterable[Ref]
    ) -> None:
        forward = tuple(call for call in step.forward if call in calls)
        part = replace(step, forward=forward, outputs=(*wanted,))
        self._lifetimes, self.calls = Lifetimes(part, (), given), forward
        self.read = {ref.buffer for call in forward for ref in call.refs}
        self.sources = {each.source for each in self.read}

    @cached_property
    def code(self) -> plain.Code:
        return plain.forward_of(self._lifetimes)

    @cached_property
    def _spans(self) -> dict[Buffer, range]:
        return self._lifetimes.spans()

    def peak_bytes(self, sizes: Sizes) -> int:
        """Beside what it is given, and but for the kernels' workspace."""
        return max(self._lifetimes.memory(self._spans, partial(held_bytes, sizes)))


def held_bytes(sizes: Sizes, buffer: Buffer) -> int:
    """The most that the allocator may count for it."""
    return block_bytes(sizes(buffer.nbytes), buffer.layout.device)


def _may_run_alone(call: Call) -> bool:
    """A GPU's generator is rewound only for a whole layer."""
    return call.rerunnable and (plain.steers(call) or operators.generator_of(call) is None)


def for_a_rerun(step: Step) -> Step:
    """Forward as it runs a second time, when statistics and counters stay where they are."""

    def rewritten(call: Call) -> list[Call]:
        if call.is_marker or not any(each.source is None for each in call.made):
            return []
        op, args = operators.rerun_form(call)
        writes = tuple(each for each in call.writes if each.before.source is None)
        return [replace(call, op=op, args=args, writes=writes, first=None)]

    return replace(step, forward=each_call(step, rewritten).forward)


def works_of(calls: Sequence[Call], sizes: Sizes) -> list[Work]:
    """Of each kernel, those in loops too."""
    found = []
    for call in (each for each in calls if not each.is_marker):
        if isinstance(call.op, Loop):
            tiles, body = list(call.op.tiles(call.args[0], sizes.values)), call.op.body
            found += len(tiles) * works_of(body.forward, Sizes(body.symbols, tiles[0]))
            continue
        layouts = {path: sizes.layout(buffer.layout) for buffer, path in call.outputs}
        if call.writes and not layouts:
            layouts[()] = sizes.layout(call.refs[0].layout)
        kernel = replace(Kernel.of(call.op, call.args, call.kwargs), switches=call.switches)
        found.append(estimate.work_of(kernel.at(sizes), layouts))
    return found


class Tiers:
    """The tiers of one program, the cheapest first. They are chosen at one size, and serve all.

    Attributes:
        order: The hidden buffers, so that dropping tiers cuts the list short.
        counts: How many of those are left at each level.
        ns_per_byte: What each tier costs to make again.
        refills: For each level from the first, what makes the missing tensors from the `visible`
            ones and those that are left.
        endings: For each level, what makes the layer's results from the hidden tensors that are
            left. It is empty if only a whole rerun can.
    """

    def __init__(
        self, whole: Step, visible: list[Buffer], hidden: list[Buffer], sizes: Sizes
    ) -> None:
        bare = replace(whole, outputs=(), tangents={}, backward=(), gradients={}, held=())
        passes = rewrite.limit_reruns, shrink.normalize_from_statistics, for_a_rerun
        step, self._whole, self._hidden = pipeline.run(bare, passes), whole, hidden
        self._makers = {buffer: call for call in step.forward for buffer in call.made}
        device = rates.of(whole.outputs[0].layout.device, "estimate")
        costs = {call: sum(map(device.ns, works_of([call], sizes))) for call in step.forward}
        here = [each for each in hidden if each.layout.device == whole.outputs[0].layout.device]
        self.tiers = self._choose(costs, {*visible, *hidden}, here, lambda b: sizes(b.nbytes))
        tiered = [buffer for each in self.tiers[::-1] for buffer in each.buffers]
        self.order = [*(each for each in hidden if each not in tiered), *tiered]
        self.counts, self.ns_per_byte = [len(hidden)], list[float]()
        self.refills, needed = list[Refill](), set[Call]()
        for buffers, calls in self.tiers:
            self.counts.append(count := self.counts[-1] - len(buffers))
            nbytes = sum(sizes(each.nbytes) for each in buffers)
            self.ns_per_byte.append(sum(map(costs.__getitem__, calls)) / max(nbytes, 1))
            needed.update(calls)
            given, wanted = [*visible, *self.order[:count]], map(Ref, self.order[count:])
            self.refills.append(Refill(step, needed, given, wanted))
        self.endings = list[Refill]()
        for given in (self.order[:count] for count in self.counts):
            found = self._calls_for([ref.buffer for ref in whole.outputs], set(given), set())
            if found is None:
                self.endings.clear()
                break
            self.endings.append(Refill(step, found, given, whole.outputs))

    def _calls_for(
        self, wanted: list[Buffer], given: set[Buffer], known: set[Call]
    ) -> list[Call] | None:
        """Beside the `known` ones. None if one of them may not run again."""
        found, pending = dict[Call, None](), list(wanted)
        for each in pending:
            if (call := self._makers.get(each)) is None or not _may_run_alone(call):
                return None
            if call not in known and call not in found:
                found[call] = None
                read = (ref.buffer for ref in call.refs)
                pending += (b for b in read if b.source is None and b not in given)
        return list(found)

    def _choose(
        self,
        costs: dict[Call, int],
        saved: set[Buffer],
        candidates: list[Buffer],
        nbytes: Callable[[Buffer], int],
    ) -> list[Tier]:
        """Take the buffer that adds the least time for its bytes, for as long as that beats running
        all that is left of forward."""
        left, needed = {each: max(nbytes(each), 1) for each in candidates}, set[Call]()
        total, left_ns = sum(left.values()), sum(costs.values())
        tiers, rate = list[Tier](), 0.0

        def is_full(tier: Tier) -> bool:
            return sum(map(nbytes, tier.buffers)) >= _LEAST_SHARE * total

        while left:
            found = ((each, self._calls_for([each], saved, needed)) for each in left)
            ways = {each: way for each, way in found if way is not None}
            prices = {b: sum(map(costs.__getitem__, way)) / left[b] for b, way in ways.items()}
            buffer = min(prices, key=prices.__getitem__, default=None)
            if buffer is None or prices[buffer] >= left_ns / sum(left.values()):
                break
            is_dearer = prices[buffer] > _NEXT_TIER * rate and len(tiers) < _MOST_TIERS
            if not tiers or (is_dearer and is_full(tiers[-1])):
                tiers.append(Tier([], []))
            buffers, own = tiers[-1]
            buffers.append(buffer)
            own += ways[buffer]
            needed.update(ways[buffer])
            left_ns -= sum(map(costs.__getitem__, ways[buffer]))
            rate = sum(map(costs.__getitem__, own)) / max(sum(map(nbytes, buffers)), 1)
            del left[buffer]
        return list(filter(is_full, tiers))

    def works_at(self, sizes: Sizes) -> Works:
        made = {buffer for each in self.tiers for call in each.calls for buffer in call.made}
        early = set(needed_for(self._whole.forward, lambda call: False, self._hidden))
        own = [call for call in self._whole.forward if made.isdisjoint(call.made)]
        last = self.endings[0].calls if self.endings else [c for c in own if c not in early]
        return Works(
            works_of([call for call in own if call in early], sizes),
            [works_of(each.calls, sizes) for each in self.tiers],
            works_of(last, sizes),
        )
