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
from torch import Tensor, nn

import checkmate_py

from . import measuring, models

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


def row(name: str, size: models.Size, share: float, time_limit: float) -> tuple[str, bool]:
    """One line of the table, and whether "auto" trained both ways where eager did not."""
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
    shares = " | ".join(f"{1 / max(largest.get(n, 1), 1):.2f}" for n in (2, 1))
    sizes = " | ".join(f"{each / measuring.MIB:,.0f}" for each in (card, budget))
    return f"| {name} | {sizes} | {'yes' if served else 'NO'} | {shares} |", served and not eager


def main() -> int:
    parser = argparse.ArgumentParser("python -m experiments.automatic", description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=["resnet50", "unet", "llama"], choices=models.NAMES
    )
    parser.add_argument("--size", default="gpu", choices=models.SIZES)
    parser.add_argument(
        "--cards", nargs="+", type=float, default=[0.8, 0.5], help="as shares of what eager needs"
    )
    parser.add_argument("--time-limit", type=float, default=10, metavar="SECONDS")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a card, or the stub: python -m tests.cuda_stub.run -m ...")
    print(f"On {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    largest = "Of the largest that trains, with accumulation | Without"
    print(f"| Model | Card (MiB) | Budget (MiB) | Trains | {largest} |")
    print("|---|---|---|---|---|---|")
    holds = True
    for name in args.models:
        for share in args.cards:
            line, served = row(name, args.size, share, args.time_limit)
            holds &= served
            print(line, flush=True)
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
