"""Simulate what offload saves a Llama of 8B with LoRA, at an H100's published rates.

Nothing is timed. Operators are priced by a roofline, and the link at 25 GB/s. It needs CUDA for
the kernels' workspace, and the stub will do: python -m tests.cuda_stub.run -m experiments.offload
"""

import argparse
import gc
import importlib
import os
import sys
from typing import Any
from unittest import mock

import torch
from matplotlib.figure import Figure

import checkmate_py
from checkmate_py.costs import estimate
from checkmate_py.planning.history import History
from checkmate_py.report.offload import waits

from . import harness
from .harness import Log
from .showing import Row, grouped

COLUMNS = ("budget_gib", "offload", "peak_bytes", "host_peak_bytes", "overhead", "unhidden", "gap")
GIB = 2**30
# The SXM card's data sheet: 989 TFLOPS of dense bfloat16, and 3.35 TB/s.
H100 = estimate.MACHINES["cuda"]._replace(flops_per_ns=989_000, bytes_per_ns=3350)


def llama_with_lora(layers: int) -> torch.nn.Module:
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, use_cache=False,
        num_hidden_layers=layers, max_position_embeddings=2**21,
    )  # fmt: skip
    with torch.device("cuda"):
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.inject_adapter_in_model(lora, net).train()


def prepare_cuda(parser: argparse.ArgumentParser) -> None:
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if not torch.cuda.is_available():
        parser.error("it needs a card or the stub: python -m tests.cuda_stub.run -m ...")
    if torch.cuda.get_device_name() == harness.STUB:  # or transformers takes the batch as padded
        importlib.import_module("tests.cuda_stub.counters").settings.booleans_read_true = True


def _row(net: torch.nn.Module, budget: float, offload: bool, args: argparse.Namespace) -> Row:
    gc.collect()
    tokens = torch.zeros(1, args.tokens, dtype=torch.long, device="cuda")
    planned: Any = checkmate_py.solve(
        net, int(budget * GIB), mode="graph", exact=False, outputs=["loss"], costs="estimate",
        offload=offload and args.host, time_limit=args.time_limit, example_inputs=(tokens,),
        example_kwargs={"labels": tokens},
    )  # fmt: skip
    plan = planned.plan
    return {
        "peak_bytes": plan.peak_bytes,
        "host_peak_bytes": plan.host_peak_bytes,
        "overhead": plan.overhead,
        "unhidden": sum(waits(History(plan.solution)).values()) / plan.solution.result.cost,
        "gap": plan.gap,
    }


def measure(args: argparse.Namespace, log: Log) -> None:
    net = llama_with_lora(2 if args.quick else 32)
    with mock.patch.dict(estimate.MACHINES, cuda=H100):
        for budget in args.budgets or ((8,) if args.quick else (64, 40, 24, 16, 10)):
            without = float("inf")
            for offload in False, True:
                with log.attempt(budget_gib=budget, offload=offload):
                    try:
                        row = _row(net, budget, offload, args)
                    except checkmate_py.BudgetError:
                        log.add(budget_gib=budget, offload=offload, status="does not fit")
                        continue
                    if row["overhead"] > without:
                        row |= {"status": "failed", "error": "it is slower with offload"}
                    without = row["overhead"]
                    log.add(budget_gib=budget, offload=offload, **row)


def draw(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    for offload, found in grouped([r for r in rows if "overhead" in r], "offload").items():
        xs, ys = [r["budget_gib"] for r in found], [100 * r["overhead"] for r in found]
        axes.plot(xs, ys, "o-", label="with offload" if offload else "without")
    axes.set(xlabel="budget (GiB)", ylabel="simulated extra time (%)", xlim=(0, None))
    axes.set(title="A simulation: Llama of 8B with LoRA, H100 rates, 25 GB/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()


def summarize(rows: list[Row]) -> list[Any]:
    lines: list[Any] = [(
        "Budget (GiB)", "Extra time without offload", "With offload",
        "Share of the step that waits for copies", "On the host (GiB)",
    )]  # fmt: skip
    for budget, found in grouped(rows, "budget_gib").items():
        times = [f"{r['overhead']:+.1%}" if "overhead" in r else r["status"] for r in found]
        last = found[-1]
        host = last.get("host_peak_bytes", 0) / GIB
        lines.append((f"{budget:g}", *times, f"{last.get('unhidden', 0):.1%}", f"{host:.0f}"))
    return lines


def main() -> int:
    parser = harness.parser("offload", __doc__)
    parser.add_argument("--tokens", type=harness.positive(int), default=65_536)
    parser.add_argument("--budgets", type=harness.positive(float), nargs="+", help="in GiB")
    parser.add_argument("--host", default="256GiB", help="the most to offload")
    parser.add_argument("--time-limit", type=harness.positive(float), default=10)
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    prepare_cuda(parser)
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
