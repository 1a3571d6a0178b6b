"""Train a Llama of 8B with LoRA on one very long sequence, with tiles and then with offload too.

Only memory is judged, so the stub will do: python -m tests.cuda_stub.run -m experiments.longest
"""

import argparse
import gc
import sys
from typing import Any

import torch
from matplotlib.figure import Figure

import checkmate_py

from . import harness, offload
from .harness import Log
from .offload import GIB
from .showing import Row

COLUMNS = "method", "tokens", "card_bytes", "host_bytes"
_TRIALS = ("tiles", 300_000, False), ("tiles and offload", 550_000, "256GiB")


def _train(tokens: int, host: Any, layers: int) -> Row:
    gc.collect()
    torch.cuda.empty_cache()
    net = offload.llama_with_lora(layers)
    optimizer = torch.optim.AdamW(each for each in net.parameters() if each.requires_grad)
    planned: Any = checkmate_py.solve(net, "auto", outputs=["loss"], costs="estimate", offload=host)
    text = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    for _ in range(2):  # the second step runs beside the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        planned(text, labels=text).loss.backward()
        optimizer.step()
    card = torch.cuda.max_memory_allocated()
    return {"tokens": tokens, "card_bytes": card, "host_bytes": planned.plan.host_peak_bytes}


def measure(args: argparse.Namespace, log: Log) -> None:
    for method, tokens, host in _TRIALS[-1:] if args.quick else _TRIALS:
        with log.attempt(method=method):
            layers = 1 if args.quick else 32
            log.add(method=method, **_train(4096 if args.quick else tokens, host, layers))


def draw(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    axes.barh([row["method"] for row in rows], [row["tokens"] for row in rows])
    axes.set(xlabel="tokens that fit")


def summarize(rows: list[Row]) -> list[Any]:
    return [("Method", "Tokens", "On the card, weights included (GiB)", "On the host (GiB)")] + [
        (
            row["method"],
            f"{row['tokens']:,}",
            *(f"{row[column] / GIB:.1f}" for column in ("card_bytes", "host_bytes")),
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("longest", __doc__)
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    offload.prepare_cuda(parser)
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
