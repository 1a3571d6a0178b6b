"""`plan.explain()`: what is kept, what is recomputed and what is alive at the peak."""

import numbers
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..budget import format_bytes
from ..errors import InputError
from ..ir import boundary
from ..offload.calls import is_transfer
from ..planning.history import History, Life, Run
from ..planning.solution import Solution
from ..text import commonest, printable, table
from . import offload
from .tiles import TileLoop, as_table, tile_loops

HEADER = "Submodule", "Kept", "Recomputed", "Extra time", "At the peak", "Rerun operators"
_FEWEST_ROWS, _MOST_ROWS = 10, 40


@dataclass(frozen=True)
class Row:
    """The tensors that one submodule's operators make. The root's name is "".

    Attributes:
        kept_bytes: Those still held when forward ends.
        recomputed_bytes: Those made again, counted each time.
        overhead: The time of its reruns, over that of the whole step without any.
        at_peak_bytes: Those alive at the step's peak, gradients included.
        reruns: How many reruns there are of each kind of operator.
    """

    module: str
    kept_bytes: int
    recomputed_bytes: int
    overhead: float
    at_peak_bytes: int
    reruns: dict[str, int]

    def cells(self, name: str | None = None) -> tuple[str, ...]:
        """The row as the table shows it, under `name` if one is given."""
        sizes = self.kept_bytes, self.recomputed_bytes, self.at_peak_bytes
        kept, recomputed, at_peak = (format_bytes(each) if each else "-" for each in sizes)
        time = f"{self.overhead:+.2%}" if self.reruns else "-"
        name = name or printable(self.module) or "(the module itself)"
        return name, kept, recomputed, time, at_peak, commonest(self.reruns)


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `Plan.explain` returns. Print it for a table.

    A tile loop counts as one operator, and all that one of its tiles holds counts as workspace.

    Attributes:
        rows: One for each submodule, in the order of forward.
        total: Their sum. Its `at_peak_bytes` and `peak_workspace_bytes` add up to the peak.
        peak_operator: The operator at which the peak falls, in `peak_module` and `peak_phase`.
        peak_gradient_bytes: The parameters' gradients that are alive then.
        peak_workspace_bytes: That operator's workspace.
        tiles: The plan's tile loops, each with its rows and its workspace.
        offloaded: What waits in host memory, for each submodule.
        tiled_blocks: How many blocks of each kind run in tiles, in a live step.
    """

    rows: tuple[Row, ...]
    total: Row
    peak_module: str
    peak_operator: str
    peak_phase: str
    peak_gradient_bytes: int
    peak_workspace_bytes: int
    tiles: tuple[TileLoop, ...] = ()
    offloaded: tuple[offload.Moved, ...] = ()
    tiled_blocks: dict[str, int] = field(default_factory=dict)

    def describe_peak(self) -> str:
        """A sentence on where the peak falls and what it is made of."""
        tensors, workspace = self.total.at_peak_bytes, self.peak_workspace_bytes
        gradients = self.peak_gradient_bytes
        where = printable(self.peak_module) or "the module itself"
        return (
            f"The peak of {format_bytes(tensors + workspace)} is in {self.peak_phase},"
            f" at {self.peak_operator} in {where}:\n{format_bytes(tensors - gradients)} of"
            f" activations and their gradients, {format_bytes(gradients)} of parameter gradients,"
            f" {format_bytes(workspace)} of kernel workspace."
        )

    def __repr__(self) -> str:
        cells = [HEADER, *(row.cells() for row in self.rows), self.total.cells("total")]
        loops = [as_table(self.tiles)] if self.tiles else []
        loops += [f"Blocks in tiles: {commonest(self.tiled_blocks)}"] if self.tiled_blocks else []
        moved = [offload.as_table(self.offloaded)] if self.offloaded else []
        return "\n\n".join([table(cells, "<>>>><"), *loops, *moved, self.describe_peak()])


def explain(plan: Solution, depth: int | None = None) -> Explanation:
    if depth is not None and (not isinstance(depth, numbers.Integral) or depth < 1):
        raise InputError(f"depth must be a whole number from 1 up, not {depth!r}")
    history = History(plan)
    runs, peak = history.runs, history.peak_position
    scopes = list(dict.fromkeys(run.call.scope for run in runs))
    groups = _cut(scopes, depth or _readable_depth(scopes))
    pace = plan.pace
    is_host_bound = pace.times(plan.result.schedule).is_host_bound
    spent = [
        (run, pace.host_ns[index] if is_host_bound else run.cost_ns)
        for run, index in zip(runs, plan.result.schedule, strict=True)
        if not is_transfer(run.call)
    ]
    once_ns = max(sum(ns for run, ns in spent if not run.is_rerun), 1)
    reruns = [(run, ns) for run, ns in spent if run.is_rerun]

    def row(module: str, reruns: list[tuple[Run, int]], lives: list[Life]) -> Row:
        return Row(
            module,
            sum(life.nbytes for life in lives if life.first < history.turn <= life.last),
            sum(life.nbytes for life in lives if runs[life.first].is_rerun),
            sum((ns / once_ns for _, ns in reruns), 0.0),
            sum(life.nbytes for life in lives if life.counts_at(peak)),
            dict(Counter(run.call.label for run, _ in reruns).most_common()),
        )

    reruns_in, lives_in = defaultdict(list), defaultdict(list)
    for run, ns in reruns:
        reruns_in[groups[run.call.scope]].append((run, ns))
    for life in history.lives:
        lives_in[groups[runs[life.first].call.scope]].append(life)
    gradients = (life for life in history.lives if life.is_parameter_gradient)
    top = history.peak_run
    name = top.call.label
    if top.call.op is boundary:
        name = "the arrival of the outputs' gradients"
    return Explanation(
        tuple(
            row(each, reruns_in[each], lives_in[each]) for each in dict.fromkeys(groups.values())
        ),
        row("", reruns, history.lives),
        top.call.scope,
        f"a rerun of {name}" if top.is_rerun else name,
        "forward" if peak < history.turn else "backward",
        sum(life.nbytes for life in gradients if life.counts_at(peak)),
        runs[peak].workspace_bytes,
        tile_loops(plan),
        offload.by_module(plan, history, groups),
        dict(Counter(each.__name__ for each in plan.prepared.blocks if each.is_tiled)),
    )


def _cut(scopes: list[str], depth: int) -> dict[str, str]:
    return {scope: ".".join(scope.split(".")[:depth]) for scope in scopes}


def _readable_depth(scopes: list[str]) -> int:
    """The deepest that fits a screen, unless that says next to nothing."""

    def rows(depth: int) -> int:
        return len(set(_cut(scopes, depth).values()))

    depth = 1
    while rows(depth) < len(scopes) and (
        rows(depth) < _FEWEST_ROWS or rows(depth + 1) <= _MOST_ROWS
    ):
        depth += 1
    return depth
