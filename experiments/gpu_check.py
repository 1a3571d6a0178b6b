"""Prove the CUDA path on one card, with no network, and write what was found to one JSON file.

Each plan's predicted step time is set beside the measured one, and judged by no check.
It runs the CUDA tests, then the seven models against eager and per-block checkpointing, then flash
and cuDNN attention in bfloat16, then offload, then `"auto"` at a size that runs out of memory in
eager, then real training code under `within` beside its own checkpointing, and last all of a
Llama of 8B in 24 GiB. With `--device cpu` the
same code runs at small sizes. On the CUDA stub it judges memory alone.
"""

import argparse
import contextlib
import dataclasses
import gc
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import checkmate_py
from checkmate_py.budget import format_bytes
from checkmate_py.costs import rates

from . import harness, measuring, models, peers

_TESTS = Path(__file__).parent.parent / "tests"
_CPU_BATCH = 16  # enough that a tiny model's activations count beside its gradients
_TOLERANCES = (1e-4, 1e-3, 1e-2, 1e-1)
_OFFLOAD_SHARE = 0.6  # of eager's peak


def _on_stub(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_name(device) == harness.STUB


def _step_times(plans: dict[str, Any], seconds: dict[str, float] | None) -> dict[str, Any]:
    """For each plan, the time that it predicts and that which was measured, if any was."""
    found = {}
    for name, plan in plans.items():
        solution = plan.solution
        times = solution.pace.times(solution.result.schedule)
        found[name] = {
            "predicted_seconds": solution.result.cost / 10**9,
            "measured_seconds": seconds and seconds[name],
            "predicted_device_seconds": times.card_ns / 10**9,
            "predicted_host_seconds": times.host_ns / 10**9,
        }
    return {"step_times": found}


def _print_step_times(report: dict[str, Any]) -> None:
    for name, times in report.get("step_times", {}).items():
        predicted, measured = times["predicted_seconds"], times["measured_seconds"]
        beside = "not measured"
        if measured is not None:
            beside = f"measured {1000 * measured:,.1f} ms ({measured / predicted:.2f} times that)"
        print(f"  {name}: predicted {1000 * predicted:,.1f} ms, {beside}", flush=True)


def check_cpsat(device: torch.device) -> dict[str, Any]:
    """Without OR-Tools, `solve` warns and falls back, and every plan below would be another's."""
    from ortools.sat.python import cp_model

    status = cp_model.CpSolver().solve(cp_model.CpModel())
    return {
        "ortools": importlib.metadata.version("ortools"),
        "faults": ["CP-SAT fails"] * (status != cp_model.OPTIMAL),
    }


def run_tests(device: torch.device) -> dict[str, Any]:
    """On the CPU, the tests that are written for either device."""
    chosen = (
        ["-m", "cuda", str(_TESTS)] if device.type == "cuda" else [str(_TESTS / "test_devices.py")]
    )
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *chosen]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = done.stdout.splitlines() or done.stderr.splitlines()
    return {
        "output": lines[-200 if done.returncode else -1 :],
        "faults": ["tests"] * bool(done.returncode),
    }


def _workload(name: str, device: torch.device) -> models.Workload:
    if device.type == "cuda":
        return models.build(name, "gpu", device)
    return models.build(name, "tiny", batch=_CPU_BATCH)


def compare(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """Plan for the peak of per-block checkpointing."""
    workload = _workload(name, device)
    eager = workload.module.to(dtype)
    inputs = tuple(each.to(dtype) if each.is_floating_point() else each for each in workload.inputs)
    by_hand = models.with_block_checkpoints(workload).module
    budget, start = measuring.step_peak_bytes(by_hand, inputs), time.perf_counter()
    solve: Any = partial(
        checkmate_py.solve,
        eager,
        example_inputs=inputs,
        time_limit=8 if device.type == "cuda" else 2,
    )
    if (
        device.type == "cpu"
    ):  # at these sizes the gradients are all there is to checkpointing's peak
        budget = max(budget, solve("min", "anneal").plan.peak_bytes)
    planned = solve(budget)
    planning_seconds = time.perf_counter() - start
    # Atomic additions make two eager runs on a GPU differ, so that is the difference allowed.
    want, again, got = (measuring.results(each, inputs) for each in (eager, eager, planned))
    steady = (each for each in _TOLERANCES if not measuring.differences(want, again, each / 4))
    tolerance = next(steady, _TOLERANCES[-1])
    modules = {"eager": eager, "checkpoint": by_hand, "planned": planned}
    peaks = {key: measuring.step_peak_bytes(each, inputs) for key, each in modules.items()}
    steps = {key: partial(measuring.train_step, each, inputs) for key, each in modules.items()}
    nodes = planned.plan.graph_module.graph.nodes
    report = {
        "attention": sorted(
            {node.name.rstrip("_0123456789") for node in nodes if "attention" in node.name}
        ),
        "solver": planned.plan.solver,
        "gap": planned.plan.gap,
        "budget_bytes": budget,
        "predicted_peak_bytes": planned.plan.peak_bytes,
        "measured_peak_bytes": peaks,
        "reserved_bytes": {key: _reserved_bytes(step, device) for key, step in steps.items()},
        "faults": ["over budget"] * (peaks["planned"] > budget),
    }
    if _on_stub(device):
        return report | _step_times({"planned": planned.plan}, None)
    seconds = measuring.best_seconds(steps, 5 if device.type == "cuda" else 1, device)
    faults = [f"differs in {each}" for each in measuring.differences(want, got, tolerance)[:5]]
    return report | {
        "predicted_overhead": planned.plan.overhead,
        "step_seconds": seconds,
        **_step_times({"planned": planned.plan}, seconds),
        "planning_seconds": planning_seconds,
        "tolerance": tolerance,
        "faults": faults + report["faults"],
    }


def against_compile(name: str, device: torch.device) -> dict[str, Any]:
    """`fuse=True` at the peak of `torch.compile`. On the CPU that peer is left without Inductor."""
    workload, cuda, start = _workload(name, device), device.type == "cuda", time.perf_counter()
    peer = peers.compiled(workload, 0.5, "inductor" if cuda else "aot_eager")
    ready = {"torch.compile": time.perf_counter() - start}
    budget, start = measuring.step_peak_bytes(peer, workload.inputs), time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "checkmate_py")  # as of a group that did not compile
        costs = "estimate" if _on_stub(device) else "profile"  # the stub's times all tie
        planned = peers.fused(workload, budget, costs=costs, time_limit=8 if cuda else 2)
    ready["planned"] = time.perf_counter() - start
    report = {
        "plan": str(planned.plan).splitlines(),
        "faults": peers.fused_faults(planned, workload, judges_values=not _on_stub(device)),
    }
    if _on_stub(device):
        return report
    modules = {"eager": workload.module, "peer": peer, "planned": planned}
    rounds = measuring.Rounds(modules, workload.inputs, 11 if cuda else 1)
    times = rounds.ratio("planned", "peer").columns("over_compile")
    times |= rounds.ratio("planned", "eager").columns("over_eager")
    return report | {"step_time": times, "ready_seconds": ready}


def _reserved_bytes(work: Callable[[], Any], device: torch.device) -> int | None:
    """The most that the allocator takes from the card for `work`, starting with nothing cached."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    work()
    return torch.cuda.max_memory_reserved(device) - before


def in_bfloat16(name: str, backend: SDPBackend, device: torch.device) -> dict[str, Any]:
    """The CPU has flash attention only."""
    backend = backend if device.type == "cuda" else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel(backend):
        report = compare(name, device, torch.bfloat16)
    word = backend.name.partition("_")[0].lower()
    reached = any(word in each for each in report["attention"])
    report["faults"] += [f"it did not reach {word} attention"] * (not reached)
    return report


def offloaded(mode: Any, device: torch.device) -> dict[str, Any]:
    """With and without offload at one budget: results, both pools, and the times."""
    eager, inputs, _ = _workload("llama", device)
    budget = int(_OFFLOAD_SHARE * measuring.step_peak_bytes(eager, inputs))
    modules: dict[str, Any] = {"eager": eager}
    for name, offload in ("recomputing", False), ("offloading", True):
        modules[name] = checkmate_py.solve(
            eager, budget, mode=mode, exact=True, offload=offload, example_inputs=inputs,
            time_limit=8 if device.type == "cuda" else 2,
        )  # fmt: skip
    planned = modules["offloading"]
    want, again, _, got = (measuring.results(m, inputs) for m in (eager, eager, planned, planned))
    peak, plan = measuring.step_peak_bytes(planned, inputs), planned.plan
    pool, faults = plan.solution.pool, ["over budget"] * (peak > budget)
    faults += ["nothing was offloaded"] * (pool is None)
    faults += ["over the host's limit"] * bool(pool and pool.size_bytes > pool.limit_bytes)
    report = {
        "plan": str(plan).splitlines(),
        "budget_bytes": budget,
        "measured_peak_bytes": peak,
        "predicted_host_peak_bytes": plan.host_peak_bytes,
        "host_pool_bytes": pool and pool.size_bytes,
        "faults": faults,
    }
    plans = {key: modules[key].plan for key in ("recomputing", "offloading")}
    if _on_stub(device):
        return report | _step_times(plans, None)
    steady = (t for t in (0, *_TOLERANCES) if not measuring.differences(want, again, t / 4))
    tolerance = next(steady, _TOLERANCES[-1])
    faults += [f"differs in {each}" for each in measuring.differences(want, got, tolerance)[:5]]
    steps = {key: partial(measuring.train_step, each, inputs) for key, each in modules.items()}
    measuring.best_seconds(steps, 2, device)  # the first steps plan and compile
    seconds = measuring.best_seconds(steps, 5 if device.type == "cuda" else 1, device)
    return report | {
        "link_bytes_per_second": 1000 * plan.solution.link.bytes_per_ms,
        "predicted_overhead": {key: each.overhead for key, each in plans.items()},
        "measured_overhead": {key: each / seconds["eager"] - 1 for key, each in seconds.items()},
        "step_seconds": seconds,
        **_step_times(plans, seconds),
        "tolerance": tolerance,
    }


@contextlib.contextmanager
def _capped(device: torch.device, room: int) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Give a way to run work that raises if it needs more than `room` new bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        share = (torch.cuda.memory_reserved(device) + room) / total
        torch.cuda.set_per_process_memory_fraction(share, device)

    def run(work: Callable[[], Any]) -> None:
        peak = measuring.peak_bytes(work, device)
        if peak > room:  # the CPU's allocator takes no cap
            raise torch.OutOfMemoryError(f"it needed {format_bytes(peak)}")

    try:
        yield run
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def out_of_memory(device: torch.device) -> dict[str, Any]:
    """The CPU's memory takes no cap, so there the budget is given as a size."""
    module, inputs, _ = _workload("gpt2", device)
    needed, faults = measuring.step_peak_bytes(module, inputs), ["eager fits under the cap"]
    optimizer, losses = torch.optim.AdamW(module.parameters(), lr=1e-4), []
    with _capped(device, int(0.7 * needed)) as run:
        try:
            run(partial(measuring.train_step, module, inputs))
        except torch.OutOfMemoryError:
            faults.clear()
        module.zero_grad()
        gc.collect()
        budget = "auto" if device.type == "cuda" else int(0.45 * needed)
        planned: Any = checkmate_py.solve(
            module, budget, example_inputs=inputs, time_limit=5, optimizer=optimizer
        )
        for _ in range(3):
            for _ in range(2):
                run(lambda: losses.append(_accumulate(planned, inputs)))
            optimizer.step()
            optimizer.zero_grad()
    faults += ["the loss did not fall"] * (not (losses[-1] < losses[0] or _on_stub(device)))
    return {
        "eager_peak_bytes": needed,
        "plan": str(planned.plan).splitlines(),
        "losses": None if _on_stub(device) else losses,
        "faults": faults,
    }


def _accumulate(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> float:
    (loss := module(*inputs)).backward()
    return loss.item()


def run_experiment(name: str, device: torch.device) -> dict[str, Any]:
    """Its times are reported and not judged.

    It has a process of its own, since it sets up the allocator or a process group. That process
    sees one card, or TRL would train on them all.
    """
    options, environment = ["--device", device.type], dict(os.environ)
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        card = visible.split(",")[device.index] if visible else str(device.index)
        environment["CUDA_VISIBLE_DEVICES"] = card
    else:
        options.append("--quick")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", f"experiments.{name}", *options, "--out", folder]
        done = subprocess.run(
            command, capture_output=True, text=True, check=False, cwd=harness.ROOT, env=environment
        )
        record = Path(folder, f"{name}.json")
        rows = json.loads(record.read_text()).get("rows", []) if record.exists() else []
    faults = [
        f"{', '.join(row[each] for each in ('job', 'budget') if each in row)}: {row['error']}"
        for row in rows
        if row["status"] == "failed"
    ]
    if done.returncode and not faults:
        faults.append(f"it ended with status {done.returncode}")
    return {
        "summary": done.stdout.splitlines(),
        "rows": rows,
        "output": done.stderr.splitlines()[-200:] if faults else [],
        "faults": faults,
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m experiments.gpu_check", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"), metavar="FILE")
    args = parser.parse_args()
    device, cuda = args.device, args.device.type == "cuda"
    if cuda and (device.index or 0) >= torch.cuda.device_count():
        parser.error(
            f"this machine has no {device}: run it with --device cpu (make gpu-check DEVICE=cpu)"
        )
    if cuda:
        device = torch.device("cuda", device.index or 0)
    checks: dict[str, Any] = {"CP-SAT": check_cpsat, "tests": run_tests}
    checks |= {name: partial(compare, name) for name in models.NAMES}
    for name in ("llama", "resnet50") if cuda else ("llama",):
        checks[f"{name}, fused"] = partial(against_compile, name)
    checks["llama, flash attention"] = partial(in_bfloat16, "llama", SDPBackend.FLASH_ATTENTION)
    checks["vit, cuDNN attention"] = partial(in_bfloat16, "vit", SDPBackend.CUDNN_ATTENTION)
    checks |= {f"offload, {mode}": partial(offloaded, mode) for mode in ("graph", "live")}
    checks["out of memory"] = out_of_memory
    checks |= {name: partial(run_experiment, name) for name in ("pace", "whole")}
    card = torch.cuda.get_device_name(device) if cuda else None
    if _on_stub(device):
        card = "none: this is the CUDA stub, so no value or time was judged"
        # Otherwise transformers reads that the batch is padded, and flash attention takes no mask.
        importlib.import_module("tests.cuda_stub.counters").settings.booleans_read_true = True
    print(f"card: {card}")
    report: dict[str, Any] = {"card": card, "device": str(device), "torch": torch.__version__}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name, check in checks.items():
        start = time.perf_counter()
        try:
            report[name] = check(device)
        except Exception:
            report[name] = {"faults": [traceback.format_exc()]}
        report[name]["seconds"] = time.perf_counter() - start
        args.out.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{name}: {'; '.join(report[name]['faults']) or 'ok'}", flush=True)
        _print_step_times(report[name])
        for line in report[name].get("summary", []):
            print(f"  {line}".rstrip(), flush=True)
        if name == "CP-SAT" and report[name]["faults"]:
            return 1
    if device in rates.measured:
        report["rates"] = dataclasses.asdict(rates.measured[device])
        args.out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"written to {args.out}")
    return int(any(report[name]["faults"] for name in checks))


if __name__ == "__main__":
    sys.exit(main())
