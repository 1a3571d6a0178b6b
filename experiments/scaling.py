"""Planning time and memory, capture included, from a small GPT-2 to a 7B Llama on no device."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from matplotlib.figure import Figure

import checkmate_py
from checkmate_py.solvers.annealing.anneal import warm_up

from . import harness, models
from .harness import Log
from .measuring import MIB
from .showing import Row, grouped

COLUMNS = (
    "model", "layers", "budget", "operators", "seconds", "resident_bytes", "baseline_peak_bytes",
    "peak_bytes", "overhead", "gap",
)  # fmt: skip
LLAMA = "llama-7b on meta"
# A shallow model cannot get down to a quarter of its peak, and 58% of the Llama's is gradients.
_POINTS = (
    ("gpt2", 1, "75%"),
    ("gpt2", 4, "50%"),
    ("gpt2", 12, "25%"),
    ("gpt2", 40, "25%"),
    ("gpt2", 180, "25%"),
    (LLAMA, 32, "65%"),
)
_QUICK_POINTS = (("gpt2", 2, "75%"),)


def _llama_7b(layers: int) -> models.Workload:
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=4096)
    with torch.device("meta"):
        module = models.NextToken(transformers.LlamaForCausalLM(config))
        return models.Workload(module, (torch.zeros(1, 4096, dtype=torch.int64),), ())


def plan(name: str, layers: int, budget: str, quick: bool) -> Row:
    """Call it in a new process: the memory is that of the whole process, model included."""
    if name == LLAMA:
        module, inputs, _ = _llama_7b(layers)
    else:
        module, inputs, _ = models.build(name, batch=2 if quick else None, depth=layers)
    options: Row = {"costs": "estimate"} if name == LLAMA or quick else {}
    start = time.perf_counter()
    made: Any = checkmate_py.solve(module, budget, example_inputs=inputs, **options).plan
    seconds, resident = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    figures = "baseline_peak_bytes", "peak_bytes", "overhead", "gap"
    return {
        "operators": len(made.solution.prepared.step.calls),
        "seconds": seconds,
        "resident_bytes": resident.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    } | {figure: getattr(made, figure) for figure in figures}


def measure(args: argparse.Namespace, log: Log) -> None:
    warm_up()  # the annealer is compiled once for each installation
    for name, layers, budget in _QUICK_POINTS if args.quick else _POINTS:
        labels = {"model": name, "layers": layers, "budget": budget}
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with log.attempt(**labels), fresh:
            log.add(**labels, **fresh.submit(plan, name, layers, budget, args.quick).result())


def draw(figure: Figure, rows: list[Row]) -> None:
    figure.set_size_inches(9, 3.6)
    panels = ("seconds", 1, "planning time (s)"), ("resident_bytes", 2**30, "process memory (GiB)")
    for axes, (column, unit, label) in zip(figure.subplots(1, 2), panels, strict=True):
        for name, found in grouped(rows, "model").items():
            sizes = [row["operators"] for row in found]
            axes.plot(sizes, [row[column] / unit for row in found], "o-", label=name)
        axes.set(xscale="log", xlabel="operators, views not counted", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()


def summarize(rows: list[Row]) -> list[Any]:
    header = "Model", "Layers", "Operators", "Eager's peak (MiB)", "Budget", "Extra cost", "Gap"
    return [(*header, "Time (s)", "Memory (GiB)")] + [
        (
            row["model"],
            row["layers"],
            f"{row['operators']:,}",
            f"{row['baseline_peak_bytes'] / MIB:,.0f}",
            row["budget"],
            f"{row['overhead']:+.1%}",
            f"{row['gap']:.1%}",
            f"{row['seconds']:.0f}",
            f"{row['resident_bytes'] / 2**30:.1f}",
        )
        for row in rows
    ]


def main() -> int:
    args = harness.parser("scaling", __doc__).parse_args()
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
