"""Choose, by timing, which groups run compiled, and whether images have their channels last."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from .. import notices
from ..costs import measure
from ..costs.estimate import estimate_ns
from ..costs.kernel import Kernel
from ..errors import BudgetError, SpeedWarning
from ..ir import Call, Step
from ..ir.groups import Group
from ..ir.loops import Loop
from ..ir.sizes import Sizes
from ..passes import fusion
from ..passes.shrink import each_call
from . import compiling, store

_LEAST_SHARE = 1 / 2000  # of the step's estimated time, for all calls of a group to be compiled
_MARGIN = 0.9  # convolutions may be a tenth slower with other strides, since the groups gain
_LONG_ROUNDS = 8

SizedCall = tuple[Call, Sizes]  # a call, and the sizes that it runs at


def sites(step: Step, sizes: Sizes) -> list[SizedCall]:
    """The calls of groups, those in tile loops included."""
    return [(call, at) for call, at in calls_in(step, sizes) if isinstance(call.op, Group)]


def choose(
    step: Step, sizes: Sizes, is_timed: bool, report: Callable[[str], None]
) -> tuple[set[Call], dict[Group, Group]]:
    """The calls that run compiled, and the groups that have been compiled. Unless it `is_timed`,
    every group that compiles is kept."""
    found = sites(step, sizes)
    spent: Counter[Any] = Counter()
    for call, at in calls_in(step, sizes):
        parts = _parts(call, at) if isinstance(call.op, Group) else [(call, at)]
        spent[call.op] += sum(_estimate_ns(*part) for part in parts)
    least = _LEAST_SHARE * spent.total()
    worthy = [(call, at) for call, at in found if spent[call.op] >= least]
    compiled, kernels = as_given(worthy, report)
    if not is_timed:
        return compiled, kernels
    report("timing fused groups")
    races = {call: _race(call, at, kernels) for call, at in found if call in compiled}
    won = set(filter(_is_won, dict.fromkeys(races.values())))
    return {call for call, race in races.items() if race in won}, kernels


def as_given(
    wanted: Iterable[SizedCall], report: Callable[[str], None]
) -> tuple[set[Call], dict[Group, Group]]:
    """Like `choose`, with no timing: all that are `wanted` and compile are kept."""
    found = list(wanted)
    kernels = _compile(found, report)
    return {call for call, _ in found if call.op in kernels}, kernels


def _compile(found: Sequence[SizedCall], report: Callable[[str], None]) -> dict[Group, Group]:
    groups = {call.op: _own_sizes(call, sizes) for call, sizes in found}
    ready: dict[Group, Group | str] = {}
    for device in dict.fromkeys(call.device for call, _ in found):
        here = {call.op: groups[call.op] for call, _ in found if call.device == device}
        ready |= compiling.compiled(here, device, report)
    if failed := [(group, why) for group, why in ready.items() if isinstance(why, str)]:
        message = (
            f"checkmate_py: Inductor could not compile {len(failed)} of {len(ready)} groups, which"
            f" run unfused. The first is {failed[0][0].name}: {failed[0][1]}"
        )
        notices.warn(notices.Notice(SpeedWarning, "uncompiled groups", message))
    return {group: op for group, op in ready.items() if isinstance(op, Group)}


def applied(step: Step, chosen: Set[Call], kernels: Mapping[Group, Group]) -> Step:
    """`step`, with the groups of the `chosen` calls compiled, and the others unfused."""

    @functools.cache
    def form(op: Any, is_chosen: bool) -> Any:
        if isinstance(op, Loop):
            return replace(op, body=applied(op.body, chosen, kernels))
        if isinstance(op, Group):
            return kernels[op] if is_chosen else compiling.unfused(op)
        return op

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


def calls_in(step: Step, sizes: Sizes) -> Iterator[SizedCall]:
    for call in (form for each in step.calls for form in (each, each.first) if form is not None):
        if isinstance(call.op, Loop):
            yield from calls_in(call.op.body, fusion.first_tile(call, sizes))
        elif not call.is_marker:
            yield call, sizes


def _own_sizes(call: Call, sizes: Sizes) -> Sizes:
    return Sizes(call.op.body.symbols, tuple(map(sizes, call.args[0])))


def _parts(call: Call, sizes: Sizes) -> list[SizedCall]:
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
    """The call of a group, unfused and compiled."""
    return tuple(_kernel(op, call, sizes) for op in (compiling.unfused(call.op), kernels[call.op]))


def _is_won(race: tuple[Kernel, ...]) -> bool:
    """The outcome is stored, so that one machine goes on making the same choice."""
    if (is_won := store.read(_key(race))) is None:
        try:
            unfused, compiled = measure.times_ns(race)
            if compiled >= unfused:  # often only because a timing met fresh pages
                unfused, compiled = measure.times_ns(race, _LONG_ROUNDS)
        except BudgetError:  # the device has no room for one of them, and a kernel needs the least
            return True
        is_won = compiled < unfused
        store.write(_key(race), is_won)
    return bool(is_won)


def _key(kernels: Sequence[Kernel]) -> tuple[Any, ...]:
    device = kernels[0].device if kernels else torch.device("cpu")
    described = [(getattr(k.op, "code", k.op.__name__), k.key) for k in kernels]
    return compiling.machine_of(device), measure.environment(device), described
