"""The form of a prepared step in which runs of memory-bound calls are groups."""

import weakref
from dataclasses import replace
from itertools import compress

from ..costs.table import Costs
from ..fusion import choosing, toolchain
from ..ir import Call
from ..ir.groups import Group
from ..ir.sizes import Sizes
from ..passes import fusion, pipeline
from ..passes.tiles import UnsuitedError
from . import progress
from .prepared import Prepared

_made = weakref.WeakKeyDictionary[Prepared, Prepared]()


def already_fused(base: Prepared) -> Prepared | None:
    return _made.get(base)


def fused(
    base: Prepared, sizes: Sizes, costs: Costs, given: tuple[int, ...] | None = None
) -> Prepared:
    """`base`, with or without tiles, as it runs with `fuse=True`.

    The first fusion is tuned for `sizes` and serves at all others, so nothing more is compiled. Its
    `fusion` says first whether images have their channels innermost, and then whether each group
    runs compiled. What is `given` of that is not timed.
    """
    known = _made.get(base)
    if known is None or given not in (None, known.fusion):
        known = _made[base] = _fuse(base, sizes, costs, given)
    return known


def _fuse(base: Prepared, sizes: Sizes, costs: Costs, given: tuple[int, ...] | None) -> Prepared:
    if not base.abstract:
        toolchain.require(base.table.device)
    is_timed = costs == "profile" and not base.abstract
    step = fusion.restate(base.looped or pipeline.run(base.eager, pipeline.BEFORE_FUSION))
    changed = fusion.channels_last(step)
    if given is not None:
        is_changed = given[:1] == (1,)
    else:
        is_changed = changed is not step and (
            not is_timed or choosing.gains_by_other_strides(step, changed, sizes)
        )
    step = fusion.fuse(changed if is_changed else step, sizes)
    sites = choosing.sites(step, sizes)
    if base.abstract:
        chosen, kernels = set[Call](), dict[Group, Group]()
    elif given is None or len(given) == 1:
        chosen, kernels = choosing.choose(step, sizes, is_timed, progress.report)
    elif len(given) == 1 + len(sites):
        chosen, kernels = choosing.as_given(compress(sites, given[1:]), progress.report)
    else:
        raise UnsuitedError
    choices = tuple(map(int, (is_changed, *(call in chosen for call, _ in sites))))
    step = pipeline.run(choosing.applied(step, chosen, kernels), pipeline.AFTER_FUSION)
    return replace(base, table=base.table_for(step), fusion=choices)
