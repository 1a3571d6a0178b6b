"""`fuse=True` against eager and `torch.compile`: step times, and the wait for a first step."""

import argparse
import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from matplotlib.figure import Figure
from torch import nn

import checkmate_py
from checkmate_py.ir import products

from . import harness, measuring, models, peers
from .harness import Log, Row

_TIMES = "half", "half_with_blas", "over_compile"
_WAITS = "compile_cold_seconds", "cold_seconds", "warm_seconds"
COLUMNS = "model", *_TIMES, *_WAITS
_PEERS_SHARE = 0.5  # its activation_memory_budget


def fused(workload: models.Workload, budget: int | str, **options: Any) -> Any:
    module = copy.deepcopy(workload.module)
    return checkmate_py.solve(module, budget, example_inputs=workload.inputs, fuse=True, **options)


def faults(planned: Any, workload: models.Workload, judges_values: bool = True) -> list[str]:
    """Its gradients together may be four times as far from float64's as eager's are. Dropout draws
    other masks in float64 on a card, and then eager's are simply far."""
    module, inputs, _ = workload
    plan, got = planned.plan, measuring.results(planned, inputs)
    found = ["not fused"] * (not plan.fused)
    found += ["over budget"] * (measuring.step_peak_bytes(planned, inputs) > plan.budget_bytes)
    if not judges_values:
        return found
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    true, want = (
        measuring.results(copy.deepcopy(module).double(), wide),
        measuring.results(module, inputs),
    )
    allowed = min(4 * _distance(true, want) + 1e-6, 0.2)
    found += ["its gradients differ by more than rounding"] * (not _distance(want, got) <= allowed)
    others = [name for name in measuring.differences(want, got, 1e-2) if "gradient" not in name]
    return found + [f"differs in {name}" for name in others[:5]]


def _distance(want: measuring.Results, got: measuring.Results) -> float:
    names = [name for name, each in want.items() if "gradient" in name and each is not None]
    a, b = (torch.cat([each[name].flatten() for name in names]) for each in (want, got))  # type: ignore[union-attr]
    return float((a.double() - b).norm() / a.double().norm())


def ratios(
    modules: dict[str, nn.Module], pairs: dict[str, tuple[str, str]], inputs: Any, rounds: int
) -> Row:
    """For each pair, the first's time over the second's: the median of rounds taken in turns."""
    steps = {name: partial(measuring.train_step, each, inputs) for name, each in modules.items()}
    times = [measuring.best_seconds(steps, 1, inputs[0].device) for _ in range(rounds)]
    return {key: statistics.median(t[a] / t[b] for t in times) for key, (a, b) in pairs.items()}


def _workload(name: str, args: argparse.Namespace) -> models.Workload:
    size = harness.model_size(args)
    return models.build(name, size, args.device, batch=64 if size == "tiny" else None)


def _peer(workload: models.Workload, args: argparse.Namespace) -> nn.Module:
    return peers.compiled(workload, _PEERS_SHARE, "aot_eager" if args.quick else "inductor")


def _ready_seconds(name: str, args: argparse.Namespace, is_ours: bool) -> float:
    workload, start = _workload(name, args), time.perf_counter()
    if is_ours:
        measuring.results(fused(workload, "50%"), workload.inputs)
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
    workload, pairs = (
        _workload(name, args),
        {"half": ("half", "eager"), "half_with_blas": ("blas", "eager")},
    )
    modules: Row = {"eager": workload.module}
    with _cache_in(ours):
        half = measuring.step_peak_bytes(workload.module, workload.inputs) // 2
        modules["half"] = fused(workload, half)
        with mock.patch.object(products, "are_available", lambda: False):
            modules["blas"] = fused(workload, half)
    wrong = faults(modules["half"], workload)
    if has_peer:
        with _cache_in(theirs):
            modules["peer"] = _peer(workload, args)
        with _cache_in(ours):
            peak = measuring.step_peak_bytes(modules["peer"], workload.inputs)
            modules["beside"], pairs["over_compile"] = fused(workload, peak), ("beside", "peer")
        wrong += faults(modules["beside"], workload, judges_values=False)
    if wrong:
        row |= {"status": "failed", "error": ", ".join(wrong)}
    return row | ratios(modules, pairs, workload.inputs, args.rounds)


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
    for axes, (column, label) in zip(
        figure.subplots(1, 2, sharey=True), labels.items(), strict=True
    ):
        axes.barh([row["model"] for row in rows], [row.get(column, 0) for row in rows])
        axes.axvline(1, color="black")
        axes.set(xlabel=f"step time {label}")


def summarize(rows: list[Row]) -> list[Any]:
    header = (
        "Model", "Time over eager's, at half its peak", "The same, with no products by oneDNN",
        "Time over torch.compile's, at its peak", "torch.compile ready, cold (s)",
        "Ours ready, cold (s)", "Ours ready, warm (s)",
    )  # fmt: skip
    means = Row(model="Geometric mean") | {
        column: statistics.geometric_mean(values)
        for column in _TIMES
        if (values := [row[column] for row in rows if column in row])
    }
    digits = dict.fromkeys(_TIMES, 2) | dict.fromkeys(_WAITS, 0)
    return [header] + [
        (row["model"], *(f"{row[c]:.{n}f}" if c in row else "" for c, n in digits.items()))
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
