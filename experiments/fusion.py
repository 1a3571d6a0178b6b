"""`fuse=True` against eager and `torch.compile`: step times, and the wait for a first step."""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib.figure import Figure
from torch import nn

from . import harness, measuring, models, peers, showing
from .harness import Log
from .showing import Row

_TIMES = "half", "over_compile"
_WAITS = "compile_cold_seconds", "cold_seconds", "warm_seconds"
COLUMNS = "model", *measuring.spread_columns(*_TIMES), *_WAITS
_PEERS_SHARE = 0.5  # its activation_memory_budget


def _workload(name: str, args: argparse.Namespace) -> models.Workload:
    size = harness.model_size(args)
    return models.build(name, size, args.device, batch=64 if size == "tiny" else None)


def _peer(workload: models.Workload, args: argparse.Namespace) -> nn.Module:
    return peers.compiled(workload, _PEERS_SHARE, "aot_eager" if args.quick else "inductor")


def _ready_seconds(name: str, args: argparse.Namespace, is_ours: bool) -> float:
    workload, start = _workload(name, args), time.perf_counter()
    if is_ours:
        measuring.results(peers.fused(workload, "50%"), workload.inputs)
    else:
        _peer(workload, args)
    return time.perf_counter() - start


def _cache_in(folder: Path) -> Any:
    """Inductor keeps its precompiled header in the temporary folder, wherever its cache is."""
    folder.mkdir(exist_ok=True)
    return mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder), TMPDIR=str(folder))


def _waits(name: str, args: argparse.Namespace, theirs: Path, ours: Path) -> Row:
    """Each in a new process. The second of ours finds the cache that the first has left."""
    row = Row()
    for column, cache in zip(_WAITS, (theirs, ours, ours), strict=True):
        with _cache_in(cache), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new:
            row[column] = new.submit(_ready_seconds, name, args, cache == ours).result()
    return row


def _compare(name: str, args: argparse.Namespace, folder: Path) -> Row:
    theirs, ours, has_peer = folder / "theirs", folder / "ours", name in (args.against or [name])
    row = Row(model=name) | (_waits(name, args, theirs, ours) if has_peer else {})
    workload, pairs = _workload(name, args), {"half": ("half", "eager")}
    modules: Row = {"eager": workload.module}
    with _cache_in(ours):
        half = measuring.step_peak_bytes(workload.module, workload.inputs) // 2
        modules["half"] = peers.fused(workload, half)
    wrong = peers.fused_faults(modules["half"], workload)
    if has_peer:
        with _cache_in(theirs):
            modules["peer"] = _peer(workload, args)
        with _cache_in(ours):
            peak = measuring.step_peak_bytes(modules["peer"], workload.inputs)
            modules["beside"] = peers.fused(workload, peak)
        pairs["over_compile"] = "beside", "peer"
        wrong += peers.fused_faults(modules["beside"], workload, judges_values=False)
    if wrong:
        row |= {"status": "failed", "error": ", ".join(wrong)}
    rounds = measuring.Rounds(modules, workload.inputs, args.rounds)
    for column, pair in pairs.items():
        row |= rounds.ratio(*pair).columns(column)
    return row


def measure(args: argparse.Namespace, log: Log) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models or (("llama",) if args.quick else models.NAMES):
            (folder := Path(scratch, name)).mkdir()
            with log.attempt(model=name):
                log.add(**_compare(name, args, folder))


def draw(figure: Figure, rows: list[Row]) -> None:
    labels = {
        "half": "over eager's, at half its peak",
        "over_compile": "over torch.compile's, at its peak",
    }
    figure.set_size_inches(8, 3.4)
    for axes, (column, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        found = [row for row in rows if column in row]
        showing.draw_ratios(axes, [row["model"] for row in found], found, column)
        axes.set(xlabel=f"fused step's time\n{label}")
    figure.suptitle(showing.SPREAD, fontsize=9)


def summarize(rows: list[Row]) -> list[Any]:
    header = (
        "Model", "Time over eager's, at half its peak", "Time over torch.compile's, at its peak",
        "torch.compile ready, cold (s)", "Ours ready, cold (s)", "Ours ready, warm (s)",
    )  # fmt: skip
    means = Row(model="Geometric mean") | {
        column: statistics.geometric_mean(values)
        for column in _TIMES
        if (values := [row[column] for row in rows if column in row])
    }
    digits = dict.fromkeys(_TIMES, 2) | dict.fromkeys(_WAITS, 0)
    return [header] + [
        (row["model"], *(showing.with_spread(row, c, f".{n}f") for c, n in digits.items()))
        for row in (*rows, means)
    ]


def main() -> int:
    parser = harness.parser("fusion", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    parser.add_argument(
        "--against",
        nargs="+",
        choices=models.NAMES,
        help="the models that torch.compile is run on; default: all",
    )
    parser.add_argument("--rounds", type=harness.positive(int), default=7, help="of timing")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
