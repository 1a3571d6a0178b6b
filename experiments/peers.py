"""Measured peak against measured step time, for eager, PyTorch's own tools, and checkmate_py."""

import argparse
import copy
import os
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import checkmate_py

from . import harness, measuring, models, showing
from .harness import Log
from .measuring import MIB
from .showing import Row, grouped

MODELS = ("resnet50", "llama")
COLUMNS = (
    "model", "method", "setting", "peak_bytes", "stated_peak_bytes", "step_seconds",
    *measuring.spread_columns("time_over_eager", "time_over_compile"), "setup_seconds",
    "differs_in",
)  # fmt: skip
OURS, FUSED, COMPILE = "checkmate_py", "checkmate_py, fuse=True", "torch.compile"
_STYLES = {
    "eager": ("s", "black"),
    "per-block checkpoint": ("D", "tab:red"),
    "selective checkpoint": ("^", "tab:orange"),
    COMPILE: ("v", "tab:green"),
    OURS: ("o", "tab:blue"),
    FUSED: ("o", "tab:purple"),
}
_COMPILE_BUDGETS = (0.5, 1.0)  # a fused plan gets the peak of the first
_COSTLY = ("convolution", "mm", "addmm", "bmm")
_KINDS = ("loss", "gradient", "buffer", "random state")

_Variant = tuple[Row, Callable[[], nn.Module]]


def keep_costly(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    name = op.__name__.partition(".")[0]
    costly = name in _COSTLY or "attention" in name
    return CheckpointPolicy.MUST_SAVE if costly else CheckpointPolicy.PREFER_RECOMPUTE


def compiled(workload: models.Workload, share: float, backend: str) -> nn.Module:
    from torch._functorch import config  # the only place where this budget can be set

    module: Any = copy.deepcopy(workload.module)
    # Compiled code is cached on the code object, whatever the budget, so each takes its own.
    forward = type(module).forward
    own = types.FunctionType(forward.__code__.replace(), forward.__globals__)
    # Having seen another model's shapes in this function, it would compile for varying sizes.
    options: Row = {"backend": backend, "fullgraph": True, "dynamic": False}
    module.forward = torch.compile(types.MethodType(own, module), **options)
    with config.patch(activation_memory_budget=share):
        measuring.results(module, workload.inputs)
    return module


def fused(workload: models.Workload, budget: int | str, **options: Any) -> Any:
    module = copy.deepcopy(workload.module)
    return checkmate_py.solve(module, budget, example_inputs=workload.inputs, fuse=True, **options)


def fused_faults(planned: Any, workload: models.Workload, judges_values: bool = True) -> list[str]:
    """Its gradients together may be four times as far from float64's as eager's are. Dropout draws
    other masks in float64 on a card, and then eager's are simply far."""
    module, inputs, _ = workload
    plan, got = planned.plan, measuring.results(planned, inputs)
    peak = measuring.step_peak_bytes(planned, inputs, warm_up=False)
    found = ["not fused"] * (not plan.fused) + ["over budget"] * (peak > plan.budget_bytes)
    if not judges_values:
        return found
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    true = measuring.results(copy.deepcopy(module).double(), wide)
    want = measuring.results(module, inputs)
    allowed = min(4 * _distance(true, want) + 1e-6, 0.2)
    found += ["its gradients differ by more than rounding"] * (not _distance(want, got) <= allowed)
    # A running mean can be zero but for rounding, which Inductor's float32 sums put at 3e-7.
    unlike = measuring.differences(want, got, 1e-2, noise=1e-5)
    return found + [f"differs in {name}" for name in unlike if "gradient" not in name][:5]


def _distance(want: measuring.Results, got: measuring.Results) -> float:
    names = [name for name, each in want.items() if "gradient" in name and each is not None]
    a, b = (torch.cat([each[name].flatten() for name in names]) for each in (want, got))  # type: ignore[union-attr]
    return float((a.double() - b).norm() / a.double().norm())


def _planned(workload: models.Workload, plan: checkmate_py.Plan) -> nn.Module:
    module = copy.deepcopy(workload.module)
    return checkmate_py.solve(module, plan.peak_bytes, example_inputs=workload.inputs, plan=plan)


def _variants(
    name: str, workload: models.Workload, args: argparse.Namespace, log: Log, rows: list[Row]
) -> Iterator[_Variant]:
    """Each is a copy, since a step moves the buffers on. `rows` grows as they are measured."""
    selective = partial(create_selective_checkpoint_contexts, keep_costly)
    blocks = partial(models.with_block_checkpoints, workload)
    yield {"method": "eager"}, partial(copy.deepcopy, workload.module)
    yield {"method": "per-block checkpoint"}, lambda: blocks().module
    yield {"method": "selective checkpoint"}, lambda: blocks(context_fn=selective).module
    backend = args.backend or ("aot_eager" if args.quick else "inductor")
    for share in _COMPILE_BUDGETS[:1] if args.quick else _COMPILE_BUDGETS:
        labels: Row = {"method": COMPILE, "setting": f"{backend} at {share}"}
        yield labels, partial(compiled, workload, share, backend)
    plans: list[checkmate_py.Plan] = []
    start = time.perf_counter()
    with log.attempt(model=name, method=OURS):
        options: Row = {"points": 3, "time_limit": 4} if args.quick else {"points": 4}
        plans += checkmate_py.frontier(workload.module, workload.inputs, **options)
    whole = {"method": OURS, "setup_seconds": time.perf_counter() - start}
    for index, plan in enumerate(plans, start=1):
        labels = {"setting": f"point {index}", "stated_peak_bytes": plan.peak_bytes}
        yield whole | labels, partial(_planned, workload, plan)
    for peer in [row for row in rows if row["method"] == COMPILE][:1]:
        labels = {"method": FUSED, "setting": f"at the peak of {peer['setting']}"}
        yield labels, partial(fused, workload, peer["peak_bytes"], time_limit=15)


def _cache_in(folder: Path) -> Any:
    return mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder))


def _compare(name: str, args: argparse.Namespace, log: Log, caches: Path) -> None:
    size = harness.model_size(args)
    workload = models.build(name, size, args.device, batch=32 if size == "tiny" else None)
    rows: list[Row] = []
    inputs, modules = workload.inputs, {}
    want = measuring.results(workload.module, inputs)
    for labels, make in _variants(name, workload, args, log, rows):
        cache = caches / ("ours" if labels["method"] == FUSED else "theirs")
        with log.attempt(model=name, **labels), _cache_in(cache):
            start = time.perf_counter()
            module = make()
            row: Row = {"model": name, "setup_seconds": time.perf_counter() - start} | labels
            got = measuring.results(module, inputs)
            inexact, wrong = (measuring.differences(want, got, each) for each in (0, 1e-4))
            kinds = ", ".join(kind for kind in _KINDS if any(kind in each for each in wrong))
            row["differs_in"] = kinds or "last bits" * bool(inexact)
            if row["method"] == FUSED and (faults := fused_faults(module, workload)):
                row |= {"status": "failed", "error": ", ".join(faults)}
            row["peak_bytes"] = measuring.step_peak_bytes(module, inputs, warm_up=False)
            if row["method"] == OURS and (wrong or row["peak_bytes"] > row["stated_peak_bytes"]):
                row |= {"status": "failed", "error": "over its stated peak, or unlike eager"}
            modules[len(rows)] = module
            rows.append(row)
            print(name, row["method"], row.get("setting", ""), "is ready", file=sys.stderr)
    rounds = measuring.Rounds(modules, inputs, args.rounds)
    for index, row in enumerate(rows):
        ratio = rounds.ratio(index, 0).columns("time_over_eager")
        if row["method"] == FUSED:
            peer = [each["method"] for each in rows].index(COMPILE)
            ratio |= rounds.ratio(index, peer).columns("time_over_compile")
        log.add(**row, step_seconds=rounds.seconds(index), **ratio)


def measure(args: argparse.Namespace, log: Log) -> None:
    for name in args.models or (("unet",) if args.quick else MODELS):
        with log.attempt(model=name), tempfile.TemporaryDirectory() as caches:
            _compare(name, args, log, Path(caches))


def draw(figure: Figure, rows: list[Row]) -> None:
    by_model = grouped(rows, "model")
    across = min(len(by_model), 3)
    down = -(-len(by_model) // across)
    figure.set_size_inches(max(5 * across, 8), 3.6 * down + 0.8)
    for place, (name, found) in enumerate(by_model.items(), start=1):
        axes = figure.add_subplot(down, across, place)
        for method, points in grouped(found, "method").items():
            marker, colour = _STYLES[method]
            xs = [row["peak_bytes"] / MIB for row in points]
            ys = [row["time_over_eager"] for row in points]
            errors = showing.whiskers(points, "time_over_eager")
            axes.errorbar(xs, ys, errors, color=colour, linewidth=1, capsize=2)
            axes.plot([], [], marker, color=colour, label=method)
            faces = ["white" if row["differs_in"] else colour for row in points]
            axes.scatter(xs, ys, 45, faces, marker=marker, edgecolors=colour, zorder=3)
        axes.plot(
            [], [], "o", color="grey", markerfacecolor="white", label="hollow: not eager's bits"
        )
        axes.set(title=name, xlabel="measured peak (MiB)", ylabel="step time over eager's")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)


def summarize(rows: list[Row]) -> list[Any]:
    times = "Time over eager's", "Over torch.compile's"
    header = "Model", "Method", "Peak (MiB)", *times, "Set-up (s)", "Differs in"
    return [header] + [
        (
            row["model"],
            ", ".join(filter(None, (row["method"], row.get("setting")))),
            f"{row['peak_bytes'] / MIB:.0f}",
            showing.with_spread(row, "time_over_eager"),
            showing.with_spread(row, "time_over_compile"),
            f"{row['setup_seconds']:.0f}",
            row["differs_in"],
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("peers", __doc__)
    harness.add_model_arguments(parser, MODELS)
    parser.add_argument("--rounds", type=harness.positive(int), default=7, help="of timing")
    parser.add_argument("--backend", choices=("inductor", "aot_eager"), help="for torch.compile")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
