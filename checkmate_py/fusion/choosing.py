"""Choose, by timing, which groups run compiled, and which matrix products go by way of oneDNN.

The calls that have such a second form are the step's *sites*.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from ..costs import measure
from ..costs.estimate import estimate_ns
from ..costs.kernel import Kernel
from ..errors import BudgetError
from ..ir import Call, Step, products
from ..ir.groups import Group
from ..ir.loops import Loop
from ..ir.sizes import Sizes
from ..passes import fusion
from ..passes.shrink import each_call
from . import compiling, store

_LEAST_SHARE = 1 / 2000  # of the step's estimated time, for all calls of a group to be compiled
_MARGIN = 0.9  # another library, or other strides, must take no more than this share of the time
_LONG_ROUNDS = 8

Site = tuple[Call, Sizes]


def sites(step: Step, sizes: Sizes) -> list[Site]:
    """The calls that have more than one form, those in tile loops included."""
    return [site for site in calls_in(step, sizes) if _has_forms(site[0])]


def choose(
    step: Step, sizes: Sizes, is_timed: bool, report: Callable[[str], None]
) -> tuple[set[Call], dict[Group, Group]]:
    """The sites that take their second form, and the groups that have been compiled. Unless it
    `is_timed`, every group that compiles is kept, and products stay as they are."""
    found = sites(step, sizes)
    spent: Counter[Any] = Counter()
    for call, at in calls_in(step, sizes):
        parts = _parts(call, at) if isinstance(call.op, Group) else [(call, at)]
        spent[call.op] += sum(_estimate_ns(*part) for part in parts)
    least = _LEAST_SHARE * spent.total()
    worthy = [(c, at) for c, at in found if isinstance(c.op, Group) and spent[c.op] >= least]
    kernels = _compile(worthy, report)
    if not is_timed:
        return {call for call, _ in found if call.op in kernels}, kernels
    report("timing fused groups and matrix products")
    races = {call: race for call, at in found if (race := _race(call, at, kernels))}
    won = set(filter(_is_won, dict.fromkeys(races.values())))
    return {call for call, race in races.items() if race in won}, kernels


def as_given(
    wanted: Iterable[Site], report: Callable[[str], None]
) -> tuple[set[Call], dict[Group, Group]]:
    """Like `choose`, for the sites that a stored plan has in their second form."""
    found = list(wanted)
    kernels = _compile([site for site in found if isinstance(site[0].op, Group)], report)
    possible = {*kernels, *(products.FORMS if products.are_available() else ())}
    return {call for call, _ in found if call.op in possible}, kernels


def _compile(found: Sequence[Site], report: Callable[[str], None]) -> dict[Group, Group]:
    groups = {call.op: _own_sizes(call, sizes) for call, sizes in found}
    ready: dict[Group, Group | str] = {}
    for device in dict.fromkeys(call.device for call, _ in found):
        here = {call.op: groups[call.op] for call, _ in found if call.device == device}
        ready |= compiling.compiled(here, device, report)
    if failed := [(group, why) for group, why in ready.items() if isinstance(why, str)]:
        warnings.warn(
            f"checkmate_py: Inductor could not compile {len(failed)} of {len(ready)} groups, which"
            f" run unfused. The first is {failed[0][0].name}: {failed[0][1]}",
            stacklevel=2,
        )
    return {group: op for group, op in ready.items() if isinstance(op, Group)}


def applied(step: Step, chosen: Set[Call], kernels: Mapping[Group, Group]) -> Step:
    """`step`, with the `chosen` sites in their second form."""

    @functools.cache
    def form(op: Any, is_chosen: bool) -> Any:
        if isinstance(op, Loop):
            return replace(op, body=applied(op.body, chosen, kernels))
        if isinstance(op, Group):
            return kernels[op] if is_chosen else compiling.unfused(op)
        return products.FORMS[op] if is_chosen else op

    def rewrite(call: Call) -> Call:
        first = call.first and rewrite(call.first)
        return replace(call, op=form(call.op, call in chosen), first=first)

    return each_call(step, lambda call: [rewrite(call)])


def gains_by_other_strides(plain: Step, changed: Step, sizes: Sizes) -> bool:
    """Whether the convolutions of `changed` take no longer in all."""
    counts = [
        Counter(
            _kernel(call.op, call, sizes) for call in step.calls if call.op in fusion.CONVOLUTIONS
        )
        for step in (plain, changed)
    ]
    key = _key([kernel for each in counts for kernel in each.elements()])
    if (verdict := store.read(key)) is None:
        kernels = list(counts[0] | counts[1])
        times = dict(zip(kernels, measure.times_ns(kernels), strict=True))
        before, after = (sum(times[k] * n for k, n in each.items()) for each in counts)
        verdict = _MARGIN * after <= before
        store.write(key, verdict)
    return bool(verdict)


def calls_in(step: Step, sizes: Sizes) -> Iterator[Site]:
    for call in (form for each in step.calls for form in (each, each.first) if form is not None):
        if isinstance(call.op, Loop):
            yield from calls_in(call.op.body, fusion.first_tile(call, sizes))
        elif not call.is_marker:
            yield call, sizes


def _has_forms(call: Call) -> bool:
    return isinstance(call.op, Group) or products.has_form(call)


def _own_sizes(call: Call, sizes: Sizes) -> Sizes:
    return Sizes(call.op.body.symbols, tuple(map(sizes, call.args[0])))


def _parts(call: Call, sizes: Sizes) -> list[Site]:
    own = _own_sizes(call, sizes)
    return [(each, own) for each in call.op.body.forward]


def _kernel(op: Any, call: Call, sizes: Sizes) -> Kernel:
    return Kernel.of(op, call.args, call.kwargs).at(sizes)


def _estimate_ns(call: Call, sizes: Sizes) -> int:
    results = {path: sizes.layout(buffer.layout) for buffer, path in call.outputs}
    if call.writes and not results:
        results = {(): sizes.layout(call.refs[0].layout)}
    return estimate_ns(_kernel(call.op, call, sizes), results)


def _race(call: Call, sizes: Sizes, kernels: Mapping[Group, Group]) -> tuple[Kernel, ...]:
    """The call's two forms, or nothing if the second is not to be had."""
    ops: list[Any]
    if isinstance(call.op, Group):
        ops = [compiling.unfused(call.op), kernels[call.op]] if call.op in kernels else []
    else:
        ops = [call.op, products.FORMS[call.op]] if products.are_available() else []
    return tuple(_kernel(op, call, sizes) for op in ops)


def _is_won(race: tuple[Kernel, ...]) -> bool:
    """The outcome is stored, so that one machine goes on making the same choice."""
    is_group = isinstance(race[0].op, Group)
    if (is_won := store.read(_key(race))) is None:
        try:
            first, second = measure.times_ns(race)
            if is_group and second >= first:  # often only because a timing met fresh pages
                first, second = measure.times_ns(race, _LONG_ROUNDS)
        except BudgetError:  # the device has no room for one of them, and a kernel needs the least
            return is_group
        is_won = second < first * (1 if is_group else _MARGIN)
        store.write(_key(race), is_won)
    return bool(is_won)


def _key(kernels: Sequence[Kernel]) -> tuple[Any, ...]:
    device = kernels[0].device if kernels else torch.device("cpu")
    described = [(getattr(k.op, "code", k.op.__name__), k.key) for k in kernels]
    return compiling.machine_of(device), measure.environment(device), described
