"""How near `"auto"` comes to the largest budget that trains, on cards too small for eager.

A card is made small by capping the process's share of it. It needs CUDA, and the stub will do,
since only memory is judged. Each budget trains for three AdamW steps, with and without
accumulation. Budgets above the chosen one are tried in steps of 5%, up to 60% more.
"""

import argparse
import gc
import sys
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import checkmate_py

from . import harness, models
from .harness import Log
from .measuring import MIB
from .showing import Row

COLUMNS = "model", "card_bytes", "budget_bytes", "share_accumulating", "share_alone"
_HIGHER = [1 + step / 20 for step in range(12, 0, -1)]


def trains(module: nn.Module, inputs: tuple[Tensor, ...], micro_batches: int) -> bool:
    gc.collect()
    torch.cuda.empty_cache()
    optimizer = torch.optim.AdamW(module.parameters())
    try:
        for _ in range(3):
            for _ in range(micro_batches):
                loss = module(*inputs)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    except torch.OutOfMemoryError:
        return False
    finally:
        module.zero_grad()
    return True


def _row(name: str, size: models.Size, share: float, time_limit: float) -> Row:
    """It fails unless "auto" trains both ways where eager does not."""
    torch.cuda.set_per_process_memory_fraction(1.0)
    module, inputs, _ = models.build(name, size, "cuda")
    gm = module if name in ("gpt2", "llama") else torch.fx.symbolic_trace(module)
    torch.cuda.reset_peak_memory_stats()
    trains(gm, inputs, 1)
    card = int(share * torch.cuda.max_memory_allocated())
    torch.cuda.set_per_process_memory_fraction(card / torch.cuda.mem_get_info()[1])
    eager = trains(gm, inputs, 1)
    gc.collect()

    def solve(budget: int | str, solver: str, seconds: float) -> Any:
        options: dict[str, Any] = {"costs": "estimate", "time_limit": seconds}
        return checkmate_py.solve(gm, budget, solver, example_inputs=inputs, **options)

    planned = solve("auto", "cpsat", time_limit)
    budget, served = planned.plan.budget_bytes, all(trains(planned, inputs, n) for n in (1, 2))
    largest: dict[int, float] = {}
    for factor in _HIGHER:
        higher = solve(int(factor * budget), "anneal", 1)
        # A plan with no reruns runs under any larger budget, so its peak is what counts.
        factor = (
            min(factor, higher.plan.peak_bytes / budget) if not higher.plan.overhead else factor
        )
        largest |= {n: factor for n in (1, 2) if n not in largest and trains(higher, inputs, n)}
        if len(largest) == 2:
            break
    faults = ['"auto" runs out of memory'] * (not served) + ["eager fits"] * eager
    return {
        "card_bytes": card,
        "budget_bytes": budget,
        "share_accumulating": 1 / max(largest.get(2, 1), 1),
        "share_alone": 1 / max(largest.get(1, 1), 1),
    } | ({"status": "failed", "error": ", ".join(faults)} if faults else {})


def measure(args: argparse.Namespace, log: Log) -> None:
    size: models.Size = args.size or ("suite" if args.quick else "gpu")
    time_limit = args.time_limit or (2 if args.quick else 10)
    for name in args.models or (("llama",) if args.quick else ("resnet50", "unet", "llama")):
        for share in args.cards or ((0.8,) if args.quick else (0.8, 0.5)):
            with log.attempt(model=name):
                log.add(model=name, **_row(name, size, share, time_limit))


def draw(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    labels = [f"{row['model']} in {row['card_bytes'] / MIB:,.0f} MiB" for row in rows]
    for column, label in ("share_accumulating", "with accumulation"), ("share_alone", "without"):
        axes.plot([row[column] for row in rows], labels, "o", label=label)
    axes.set(xlabel="the chosen budget over the largest that trains", xlim=(0, 1.05))
    axes.legend()


def summarize(rows: list[Row]) -> list[Any]:
    largest = "Of the largest that trains, with accumulation", "Without"
    return [("Model", "Card (MiB)", "Budget (MiB)", *largest)] + [
        (
            row["model"],
            *(f"{row[column] / MIB:,.0f}" for column in ("card_bytes", "budget_bytes")),
            *(f"{row[column]:.2f}" for column in ("share_accumulating", "share_alone")),
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("automatic", __doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES)
    parser.add_argument("--size", choices=models.SIZES, help="default: gpu")
    parser.add_argument("--cards", nargs="+", type=float, help="as shares of what eager needs")
    parser.add_argument("--time-limit", type=harness.positive(float), help="default: 10 seconds")
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a card, or the stub: python -m tests.cuda_stub.run -m ...")
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
