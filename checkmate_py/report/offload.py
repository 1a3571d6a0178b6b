"""What a plan moves to host memory, for the summary, the explanation and the plot.

Its times come from the simulator, and are marked as predicted. `make gpu-check` measures them.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate

from ..budget import format_bytes
from ..offload import copies
from ..offload.calls import is_transfer
from ..planning.history import History, Run
from ..planning.solution import Solution
from ..text import commonest, printable, table
from .pace import duration

HEADER = "Offloaded from", "On the host", "Fetched", "Not hidden (predicted)", "Results of"


@dataclass(frozen=True)
class Moved:
    """The tensors of one submodule that wait in host memory.

    Attributes:
        fetched_bytes: Counted each time.
        unhidden_ns: How long compute is predicted to wait for their copies.
        makers: How many of them each kind of operator made.
    """

    module: str
    stored_bytes: int
    fetched_bytes: int
    unhidden_ns: int
    makers: dict[str, int]

    def cells(self, name: str | None = None) -> tuple[str, ...]:
        name = name or printable(self.module) or "(the module itself)"
        sizes = map(format_bytes, (self.stored_bytes, self.fetched_bytes))
        return name, *sizes, duration(self.unhidden_ns), commonest(self.makers)


def by_module(plan: Solution, history: History, groups: dict[str, str]) -> tuple[Moved, ...]:
    """`groups` has the name under which each scope is summed."""
    found = defaultdict(list)
    for run in history.runs:
        if is_transfer(run.call):
            found[groups[run.call.scope]].append(run)
    sizes, calls = _sizes(plan), plan.prepared.step.calls

    def moved(module: str, runs: list[Run]) -> Moved:
        stores = [run for run in runs if run.call.op is copies.store]
        stored = sum(sizes[run.call.refs[0].buffer] for run in stores)
        fetched = sum(sizes[run.call.refs[0].buffer] for run in runs if run.call.op is copies.fetch)
        makers = Counter(calls[run.origin].label for run in stores)
        return Moved(module, stored, fetched, sum(r.cost_ns for r in runs), dict(makers))

    return tuple(moved(module, runs) for module, runs in found.items())


def _sizes(plan: Solution) -> dict[object, int]:
    return dict(zip(plan.prepared.table.buffers, plan.prices.buffer_bytes, strict=True))


def _total(rows: tuple[Moved, ...]) -> Moved:
    makers = sum((Counter(each.makers) for each in rows), Counter[str]())
    stored = sum(each.stored_bytes for each in rows)
    fetched = sum(each.fetched_bytes for each in rows)
    return Moved("", stored, fetched, sum(each.unhidden_ns for each in rows), dict(makers))


def as_table(rows: tuple[Moved, ...]) -> str:
    return table([HEADER, *(each.cells() for each in rows), _total(rows).cells("total")], "<>>><")


def in_brief(plan: Solution) -> str:
    link, history = plan.link, History(plan)
    assert link is not None
    rate = f"{link.bytes_per_ms / 10**6:.3g} GB/s, {'measured' if link.is_measured else 'assumed'}"
    limit = format_bytes(link.capacity_bytes)
    if not plan.result.host_peak:
        return f"nothing, of {limit} allowed (link of {rate})"
    total = _total(by_module(plan, history, defaultdict(str)))
    text = (
        f"{sum(total.makers.values())} tensors ({commonest(total.makers)})\nthe host's peak is"
        f" {format_bytes(total.stored_bytes)}, of {limit} allowed\nnot hidden:"
        f" {unhidden(total.unhidden_ns)}, with a link of {rate}"
    )
    if plan.prepared.table.cards:
        return text
    return f"{text}\na CPU only stands in for a card: it hides no copy, and saves no RAM"


def host_memory(plan: Solution, history: History) -> list[int]:
    """At each run. Backward gives the host's memory back when it ends."""
    sizes = _sizes(plan)
    calls = (run.call for run in history.runs)
    return list(accumulate(sizes[c.refs[0].buffer] if c.op is copies.store else 0 for c in calls))


def waits(history: History) -> dict[int, int]:
    """How long compute waits for the link, by position."""
    runs = enumerate(history.runs)
    return {at: run.cost_ns for at, run in runs if run.cost_ns and is_transfer(run.call)}


def unhidden(ns: int) -> str:
    return f"{duration(ns)} (predicted)"
