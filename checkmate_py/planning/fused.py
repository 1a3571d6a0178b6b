"""A prepared step in which runs of memory-bound calls are groups."""

from functools import cached_property
from itertools import compress

from ..costs.table import Costs, Table
from ..fusion import choosing, toolchain
from ..ir import Call
from ..ir.groups import Group
from ..ir.sizes import Sizes
from ..passes import fusion, pipeline
from ..passes.tiles import UnsuitedError
from . import progress
from .prepared import Prepared


class Fused(Prepared):
    """`base`, with or without tiles, as it runs with `fuse=True`.

    Its `fusion` says first whether images have their channels innermost, and then whether each of
    `choosing.sites` runs compiled. What is `given` of that is not timed. It is tuned for `sizes`,
    and holds at all.
    """

    def __init__(
        self, base: Prepared, sizes: Sizes, costs: Costs, given: tuple[int, ...] | None = None
    ) -> None:
        self.base, self.tiling, self.watched = base, base.tiling, base.watched
        self.eager, self.volatile, self.weights = base.eager, base.volatile, base.weights
        self.superseded, self.replayed, self.abstract = (
            base.superseded,
            base.replayed,
            base.abstract,
        )
        self.offload = base.offload
        if not self.abstract:
            toolchain.require(base.table.device)
        is_timed = costs == "profile" and not self.abstract
        step = fusion.restate(base.unsettled)
        changed = fusion.channels_last(step)
        if given is not None:
            is_changed = given[:1] == (1,)
        else:
            is_changed = changed is not step and (
                not is_timed or choosing.gains_by_other_strides(step, changed, sizes)
            )
        step = fusion.fuse(changed if is_changed else step, sizes)
        sites = choosing.sites(step, sizes)
        if self.abstract:
            chosen, kernels = set[Call](), dict[Group, Group]()
        elif given is None or len(given) == 1:
            chosen, kernels = choosing.choose(step, sizes, is_timed, progress.report)
        elif len(given) == 1 + len(sites):
            chosen, kernels = choosing.as_given(compress(sites, given[1:]), progress.report)
        else:
            raise UnsuitedError
        self.fusion = tuple(map(int, (is_changed, *(call in chosen for call, _ in sites))))
        self.set_up(pipeline.run(choosing.applied(step, chosen, kernels), pipeline.AFTER_FUSION))

    @cached_property
    def eager_table(self) -> Table:
        return self.base.eager_table

    def time_of_tiles(self, sizes: Sizes, costs: Costs) -> float:
        return self.base.time_of_tiles(sizes, costs)


def fused(
    base: Prepared, sizes: Sizes, costs: Costs, given: tuple[int, ...] | None = None
) -> Prepared:
    """The first fusion of a step serves it at every size, so nothing more is compiled."""
    known = base.fused
    if known is None or (given is not None and given != known.fusion):
        base.fused = known = Fused(base, sizes, costs, given)
    return known
