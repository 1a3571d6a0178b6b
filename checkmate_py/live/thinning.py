"""Drop the cheap tiers of a layer's bundle and keep the rest, and let a plan choose how many."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import UntypedStorage

from ..costs import rates
from ..costs.rates import Work
from ..ir import Buffer, Call, Output, Ref, blocks
from ..layers.programs import Sized
from ..tracing.bundles import unbundled
from .demands import Demand


@dataclass(slots=True)
class Thinning:
    """The tiers of one bundle. Its *level* is how many of them have been dropped, and `planned` is
    the level that the nearest plan has for it."""

    sized: Sized
    planned: int = 0

    def level(self, bundle: UntypedStorage) -> int:
        return self.sized.tiers.counts.index(len(unbundled(bundle)))

    def thin(self, bundle: UntypedStorage, level: int) -> None:
        counts = self.sized.tiers.counts
        del unbundled(bundle)[counts[min(level, len(counts) - 1)] :]

    def next_ns_per_byte(self, bundle: UntypedStorage) -> float | None:
        """What dropping one more tier costs, if there is one."""
        prices = self.sized.tiers.ns_per_byte[self.level(bundle) :]
        return prices[0] if prices else None

    def missing_bytes(self, bundle: UntypedStorage) -> int:
        return sum(self.sized.tier_bytes[: self.level(bundle)])


def kernel_workspace(demand: Demand) -> int:
    """The most that one of a block's kernels takes."""
    return max((each.workspace_bytes for each in demand.parts), default=0)


def as_demands(works: Sequence[Work], like: Demand) -> list[Demand]:
    """Kernels that are as much slower than their estimates as those in the block `like` were."""
    device, found = rates.of(like.device, "estimate"), []
    factors = {}
    for multiplies in False, True:
        parts = [each for each in like.parts if bool(each.work.flops) == multiplies]
        estimated = sum(each.estimate_ns for each in parts)
        factors[multiplies] = sum(each.time_ns for each in parts) / estimated if estimated else 1
    for work in works:
        ns = device.ns(work)
        found.append(Demand(like.device, 0, 0, ns, True, int(ns * factors[bool(work.flops)]), work))
    return found


class Tiered(NamedTuple):
    """A layer's call as the solver sees it. `tiers` are the buffers of its tiers, the cheapest
    first, and `passing` those that its last call uses up."""

    calls: list[tuple[Call, Demand]]
    sizes: dict[Buffer, int]
    tiers: list[Buffer]
    passing: list[Buffer]


def in_tiers(call: Call, demand: Demand, sized: Sized, result_bytes: int) -> Tiered:
    """The block as a call that makes the dearest of what it saves, then one for each tier, and one
    for its results. If only a whole rerun can make those, that call reads all the others, and a
    buffer that is larger than the results, which no plan gains by keeping."""
    (bundle, _), *results = call.outputs
    works, workspace_bytes, endings = sized.works, kernel_workspace(demand), sized.tiers.endings

    def new(nbytes: int) -> Buffer:
        return Buffer(bundle.layout._replace(shape=(nbytes,)), nbytes)

    def priced(own: list[Work], extra_bytes: int) -> Demand:
        return Demand.of_all(as_demands(own, demand), demand.device, 0, extra_bytes)

    tiers = list(map(new, sized.tier_bytes))
    passing = [new(result_bytes + 1)] if results and not endings else []
    sizes = {each: each.nbytes for each in (*tiers, *passing)}
    sizes[bundle] = max(bundle.nbytes - sum(sized.tier_bytes), 1)
    made = tuple(Output(each, (place,)) for place, each in enumerate((bundle, *passing)))
    first_bytes = demand.total_bytes - sum(sizes[each] for each, _ in made)
    calls, read = [(replace(call, outputs=made), priced(works.first, first_bytes))], [bundle]
    for level in range(len(tiers), 0, -1):
        args, outputs = (*call.args, *map(Ref, read)), (Output(tiers[level - 1]),)
        peak_bytes = sized.peak_bytes(sized.tiers.refills[level - 1])
        extra_bytes = peak_bytes - sum(sized.tier_bytes[:level]) + workspace_bytes
        own = replace(call, op=blocks.tier, args=args, outputs=outputs)
        calls.append((own, priced(works.tiers[level - 1], extra_bytes)))
        read.append(tiers[level - 1])
    last_bytes = demand.total_bytes - bundle.nbytes
    if endings:
        pairs = zip(tiers, sized.tiers.tiers, strict=True)
        read = [bundle, *(b for b, own in pairs if not endings[0].read.isdisjoint(own.buffers))]
        last_bytes = sized.peak_bytes(endings[0]) + workspace_bytes
    args = *call.args, *map(Ref, (*read, *passing))
    last = replace(call, op=blocks.results, args=args, outputs=(*results,))
    calls.append((last, priced(works.last, last_bytes - result_bytes)))
    return Tiered(calls, sizes, tiers, passing)
