"""Choose, by timing, the form in which each group and each matrix product runs.

A choice is a number. Zero is the call as torch would run it, or a group's own calls one by one.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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

Site = tuple[Call, Sizes]


def sites(step: Step, sizes: Sizes) -> list[Site]:
    """The calls that have more than one form, those in tile loops included."""
    return [site for site in _calls(step, sizes) if _has_forms(site[0])]


def choose(
    step: Step, sizes: Sizes, is_timed: bool, report: Callable[[str], None]
) -> tuple[tuple[int, ...], dict[Group, Group]]:
    """A choice for each site, and the groups that have been compiled. Unless it `is_timed`, every
    group that compiles is kept, and products stay as they are."""
    found = sites(step, sizes)
    spent: Counter[Any] = Counter()
    for call, at in _calls(step, sizes):
        parts = _parts(call, at) if isinstance(call.op, Group) else [(call, at)]
        spent[call.op] += sum(_estimate_ns(*part) for part in parts)
    least = _LEAST_SHARE * spent.total()
    worthy = [(c, at) for c, at in found if isinstance(c.op, Group) and spent[c.op] >= least]
    kernels = compile_groups(worthy, report)
    report("timing fused groups and matrix products")
    races = {site: _entrants(*site, kernels) if is_timed else () for site in found}
    winners = _winners(list(dict.fromkeys(filter(None, races.values()))))
    choices = (winners.get(race, int(call.op in kernels)) for (call, _), race in races.items())
    return tuple(choices), kernels


def compile_groups(found: Sequence[Site], report: Callable[[str], None]) -> dict[Group, Group]:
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


def applied(step: Step, choices: dict[Call, int], kernels: dict[Group, Group]) -> Step:
    """`step`, with each site in its chosen form."""
    ops: dict[tuple[Any, int], Any] = {}

    def form(call: Call, choice: int) -> Any:
        if isinstance(call.op, Loop):
            return replace(call.op, body=applied(call.op.body, choices, kernels))
        if isinstance(call.op, Group):
            return kernels[call.op] if choice else compiling.unfused(call.op)
        return products.forms_of(call)[choice - 1] if choice else call.op

    def rewrite(call: Call) -> Call:
        if (key := (call.op, choices.get(call, 0))) not in ops:
            ops[key] = form(call, key[1])
        first = call.first and rewrite(call.first)
        is_same = ops[key] is call.op and first is call.first
        return call if is_same else replace(call, op=ops[key], first=first)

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


def _calls(step: Step, sizes: Sizes) -> Iterator[Site]:
    for call in (form for each in step.calls for form in (each, each.first) if form is not None):
        if isinstance(call.op, Loop):
            yield from _calls(call.op.body, fusion.first_tile(call, sizes))
        elif not call.is_marker:
            yield call, sizes


def _has_forms(call: Call) -> bool:
    return isinstance(call.op, Group) or bool(products.forms_of(call))


def _own_sizes(call: Call, sizes: Sizes) -> Sizes:
    return Sizes(call.op.body.symbols, tuple(map(sizes, call.args[0])))


def _parts(call: Call, sizes: Sizes) -> list[Site]:
    own = _own_sizes(call, sizes)
    return [(each, own) for each in call.op.body.forward]


def _kernel(op: Any, call: Call, sizes: Sizes) -> Kernel:
    return Kernel.of(op, call.args, call.kwargs).at(sizes)


def _estimate_ns(call: Call, sizes: Sizes) -> int:
    results = {path: sizes.layout(buffer.layout) for buffer, path in call.outputs}
    results = results or {(): sizes.layout(each.layout) for each in call.made[:1]}
    return estimate_ns(_kernel(call.op, call, sizes), results)


def _entrants(call: Call, sizes: Sizes, kernels: dict[Group, Group]) -> tuple[Kernel, ...]:
    if isinstance(call.op, Group):
        ops = [compiling.unfused(call.op), kernels[call.op]] if call.op in kernels else []
    else:
        ops = [call.op, *products.forms_of(call)] if products.are_available() else []
    return tuple(_kernel(op, call, sizes) for op in ops)


def _winners(races: Sequence[tuple[Kernel, ...]]) -> dict[tuple[Kernel, ...], int]:
    """An outcome is stored, so that the same machine goes on making the same choice."""
    winners = {race: store.read(_key(race)) for race in races}
    for race in [race for race, winner in winners.items() if winner is None]:
        try:
            plain, *others = measure.times_ns(race)
        except BudgetError:  # the device has no room for one of them; a kernel needs the least
            winners[race] = int(isinstance(race[0].op, Group))
            continue
        is_won = min(others) < plain * (1 if isinstance(race[0].op, Group) else _MARGIN)
        winners[race] = 1 + others.index(min(others)) if is_won else 0
        store.write(_key(race), winners[race])
    return winners


def _key(kernels: Sequence[Kernel]) -> tuple[Any, ...]:
    device = kernels[0].device if kernels else torch.device("cpu")
    described = [(getattr(k.op, "code", k.op.__name__), k.key) for k in kernels]
    return compiling.machine_of(device), measure.environment(device), described
