"""Prove the CUDA path on one card, with no network, and write what was found to one JSON file.

It runs the CUDA tests, then the seven models against eager and per-block checkpointing, then a
batch that runs out of memory in eager. With `--device cpu` the same code runs at small sizes.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import checkmate_py
from checkmate_py.budget import format_bytes

from . import measuring, models

_TESTS = Path(__file__).parent.parent / "tests"
_CPU_BATCH = 16  # enough that a tiny model's activations count beside its gradients
_TOLERANCES = (1e-4, 1e-3, 1e-2, 1e-1)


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


def compare(name: str, device: torch.device) -> dict[str, Any]:
    """Plan for the peak of per-block checkpointing."""
    workload = _workload(name, device)
    eager, inputs, _ = workload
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
    faults = [f"differs in {each}" for each in measuring.differences(want, got, tolerance)[:5]]
    return {
        "budget_bytes": budget,
        "predicted_peak_bytes": planned.plan.peak_bytes,
        "measured_peak_bytes": peaks,
        "predicted_overhead": planned.plan.overhead,
        "step_seconds": measuring.best_seconds(steps, 5 if device.type == "cuda" else 1, device),
        "planning_seconds": planning_seconds,
        "tolerance": tolerance,
        "faults": faults + ["over budget"] * (peaks["planned"] > budget),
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
    """The cap leaves room above the budget for the allocator's fragments."""
    module, inputs, _ = _workload("gpt2", device)
    needed, faults = measuring.step_peak_bytes(module, inputs), ["eager fits under the cap"]
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.01), []
    with _capped(device, int(0.7 * needed)) as run:
        try:
            run(partial(measuring.train_step, module, inputs))
        except torch.OutOfMemoryError:
            faults.clear()
        module.zero_grad()
        planned = checkmate_py.solve(
            module, int(0.45 * needed), example_inputs=inputs, time_limit=5
        )
        for _ in range(3):
            run(lambda: losses.append(measuring.train_step(planned, inputs).item()))
            optimizer.step()
            optimizer.zero_grad()
    faults += ["the loss did not fall"] * (not losses[-1] < losses[0])
    return {"eager_peak_bytes": needed, "losses": losses, "faults": faults}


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
    checks: dict[str, Any] = {"tests": run_tests}
    checks |= {name: partial(compare, name) for name in models.NAMES} | {
        "out of memory": out_of_memory
    }
    card = torch.cuda.get_device_name(device) if cuda else None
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
    print(f"written to {args.out}")
    return int(any(report[name]["faults"] for name in checks))


if __name__ == "__main__":
    sys.exit(main())
