"""The integer program on COIN-OR's CBC, in the build that PuLP ships.

CBC works in floating point, so it gets small numbers and its bounds get a margin. It runs as a
child process on an MPS file: PuLP's own driver can be stopped neither by the clock nor by Ctrl-C.
"""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..search import Search
from .processes import run_process, working_folder
from .rows import Answer, Backend, Rows, Settings, SolverError

# `import pulp` loads highspy where that is installed, and OR-Tools then fails in the same process.
_LOCATE = "import pulp; print(pulp.PULP_CBC_CMD().path)"
_WORK_PER_EFFORT = 100_000_000  # simplex iterations times non-zeros
_executables: list[str] = []


def _solve(rows: Rows, settings: Settings) -> Answer:
    search = settings.search
    with working_folder("CBC") as folder:
        executable = _locate(folder, search)
        if executable is None:
            return Answer(None, 0)
        (folder / "model.mps").write_text("\n".join(_mps(rows)))
        # The answer is binary because CBC crashes while writing some infeasible ones as text.
        actions = ("solve", "saveSolution", "answer")
        command = [executable, "model.mps", *_options(rows, settings), *actions]
        log = run_process("CBC", command, folder, search)
        return Answer(None, 0) if log is None else _read(folder / "answer", log, rows, settings)


def _locate(folder: Path, search: Search) -> str | None:
    if not _executables:
        output = run_process("PuLP", [sys.executable, "-Wignore", "-c", _LOCATE], folder, search)
        if output is None:
            return None
        if not output.strip():  # so that a later search asks again
            raise OSError("PuLP's answer was not written")
        _executables.append(output.strip().rpartition("\n")[2])
    return _executables[0]


def _mps(rows: Rows) -> Iterator[str]:
    yield from ("NAME checkmate FREE", "ROWS", " N cost")
    yield from (f" L r{row}" for row in range(len(rows.limits)))
    yield "COLUMNS"
    entries = [[f" x{column} cost {cost}"] for column, cost in enumerate(rows.costs.tolist())]
    triples = (rows.row_indices.tolist(), rows.columns.tolist(), rows.weights.tolist())
    for row, column, weight in zip(*triples, strict=True):
        if weight:
            entries[column].append(f" x{column} r{row} {weight}")
    yield from map("\n".join, entries)
    yield "RHS"
    yield from (f" limit r{row} {limit}" for row, limit in enumerate(rows.limits.tolist()))
    yield "BOUNDS"
    yield from (f" BV bound x{column}" for column in range(len(rows.costs)))
    yield "ENDATA\n"


def _options(rows: Rows, settings: Settings) -> Iterator[str]:
    iterations = int(settings.effort * _WORK_PER_EFFORT / (len(rows.columns) + 1))
    options: dict[str, object] = {
        "timeMode": "elapsed",
        "seconds": 0.8 * settings.search.seconds_left,  # it looks at the clock only now and then
        "maxNodes": min(10**9, iterations // 100),
        "passCuts": min(20, 1 + iterations // 1000),
        "strongBranching": 0,
        "heuristicsOnOff": "off" if settings.cutoff else "on",
        "randomCbcSeed": settings.search.seed % (2**31 - 2) + 1,
        "preprocess": "off",
    }
    if settings.cutoff is not None:
        options["cutoff"] = _worth_finding(settings) - 0.5
    for option, value in options.items():
        yield from (option, str(value))


def _worth_finding(settings: Settings) -> float:
    """CBC takes no hint, and looks only for objectives under this."""
    return math.inf if settings.cutoff is None else max(0, settings.cutoff - settings.tolerance)


def _read(answer: Path, log: str, rows: Rows, settings: Settings) -> Answer:
    verdict = re.search(r"^(?:Result - |(?=Problem is infeasible))(.*)", log, re.MULTILINE)
    status = verdict[1] if verdict else ""
    settings.search.hurried |= "time limit" in status
    iterations = re.search(r"^Total iterations: +(\d+)", log, re.MULTILINE)
    spent = int(iterations[1]) * len(rows.columns) / _WORK_PER_EFFORT if iterations else 0
    if "infeasible" in status:
        return Answer(None, _worth_finding(settings), spent)
    if not status.startswith(("Optimal", "Stopped")) or not answer.exists():
        raise SolverError(f"CBC gave no answer that can be read ({log.strip()[-200:]!r})")
    values = None
    if "Objective value:" in log:
        # Two counts and the objective, then values and prices: of the rows, then of the columns.
        offset = 16 + 16 * len(rows.limits)
        values = np.fromfile(answer, count=len(rows.costs), offset=offset).round().astype(np.int64)
        if len(values) < len(rows.costs):  # CBC does not check its own writes
            raise OSError("its answer is cut short")
    if status.startswith("Optimal") and values is not None:
        return Answer(values, int(rows.costs @ values), spent)
    found = re.search(r"^Lower bound: +([\d.]+)$", log, re.MULTILINE)
    bound = math.ceil(float(found[1]) * (1 - 1e-6) - 0.01) if found else 0
    return Answer(values, bound, max(spent, settings.effort))


CBC = Backend("cbc", _solve, max_weight=2**17, max_cost=2**34)
