"""Train every weight of a Llama of 8B in 24 GiB, with its gradients and AdamW's state on the host.

On a card the time is measured, and a smaller model's weights are held against the plain run's. On
the stub it is simulated: python -m tests.cuda_stub.run -m experiments.whole
"""

import argparse
import gc
import sys
import time
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

import checkmate_py

from . import harness, measuring, offload
from .harness import Log
from .offload import GIB
from .showing import Row

COLUMNS = (
    "job", "steps", "tokens_per_second", "is_simulated", "step_seconds", "unhidden_seconds",
    "peak_bytes", "host_bytes", "fetched_bytes", "stored_bytes",
)  # fmt: skip
_TOTAL_BYTES = 23 * GIB  # of a card of 24 GiB, whose context takes the rest
_LARGE = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
_SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}
_BATCH = 2, 2048


def _llama(sizes: dict[str, int], dtype: torch.dtype, device: str) -> Any:
    import transformers

    gc.collect()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def _update(net: Any, optimizer: Any, tokens: torch.Tensor, steps: int) -> None:
    for _ in range(steps):
        (net(input_ids=tokens, labels=tokens).loss / steps).backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def _check_results(device: str) -> None:
    """Atomic additions can make two plain runs on a GPU differ, so that much is allowed."""

    def trained(is_hosted: bool) -> measuring.Results:
        net = _llama(_SMALL, torch.float32, device)
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        if is_hosted:
            weight_bytes = sum(each.nbytes for each in net.parameters())
            held_bytes = torch.cuda.memory_reserved() if device == "cuda" else weight_bytes
            total = f"{held_bytes + 2 * weight_bytes} B total"
            options: Any = {"offload": "1GiB", "optimizer": optimizer, "time_limit": 1}
            net = checkmate_py.solve(net, total, exact=True, **options)
        for _ in range(3):
            _update(net, optimizer, torch.arange(32, device=device)[None], 2)
        if is_hosted and not net.plan.solution.hosted.state_bytes:
            raise AssertionError("none of the optimizer's state waits on the host")
        return {name: each.to("cpu", copy=True) for name, each in net.state_dict().items()}

    want, again, got = map(trained, (False, False, True))
    tolerance = 1e-3 if measuring.differences(want, again, 0) else 0
    if found := measuring.differences(want, got, tolerance):
        raise AssertionError(f"the weights are not the plain run's: {found[0]}")


def _train(steps: int, is_simulated: bool, args: argparse.Namespace) -> Row:
    net = _llama(_LARGE | {"num_hidden_layers": 2 if args.quick else 32}, torch.bfloat16, "cuda")
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    total_bytes = 8 * GIB if args.quick else _TOTAL_BYTES
    planned: Any = checkmate_py.solve(
        net, f"{total_bytes} B total", offload="128GiB" if is_simulated else True,
        optimizer=optimizer, costs="RTX 4090" if is_simulated else "profile", time_limit=5,
    )  # fmt: skip
    update = partial(_update, planned, optimizer, torch.randint(1000, _BATCH, device="cuda"), steps)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        update()
    torch.cuda.synchronize()
    start = time.perf_counter()
    update()
    torch.cuda.synchronize()
    seconds, solution = time.perf_counter() - start, planned.plan.solution
    if (peak_bytes := torch.cuda.max_memory_allocated()) > total_bytes:
        raise AssertionError(f"it took {peak_bytes} bytes, of a total of {total_bytes}")
    step_seconds, hosted = solution.result.cost / 10**9, solution.hosted
    if is_simulated:
        seconds = steps * step_seconds + hosted.unhidden_ns / 10**9
    return {
        "tokens_per_second": steps * _BATCH[0] * _BATCH[1] / seconds,
        "is_simulated": is_simulated,
        "step_seconds": step_seconds,
        "unhidden_seconds": hosted.unhidden_ns / 10**9,
        "peak_bytes": peak_bytes,
        "host_bytes": planned.plan.host_peak_bytes,
        "fetched_bytes": hosted.fetched_bytes,
        "stored_bytes": hosted.stored_bytes,
    }


def measure(args: argparse.Namespace, log: Log) -> None:
    is_simulated = args.device == "cuda" and torch.cuda.get_device_name() == harness.STUB
    if not is_simulated:
        with log.attempt(job="results"):
            _check_results(args.device)
            log.add(job="results")
    if args.device == "cuda":
        for steps in (1,) if args.quick else (1, 16):
            with log.attempt(job="8B", steps=steps):
                log.add(job="8B", steps=steps, **_train(steps, is_simulated, args))


def draw(figure: Figure, rows: list[Row]) -> None:
    axes, timed = figure.subplots(), [row for row in rows if "steps" in row]
    axes.bar([str(row["steps"]) for row in timed], [row["tokens_per_second"] for row in timed])
    axes.set(xlabel="steps in an update", ylabel="tokens a second")


def summarize(rows: list[Row]) -> list[Any]:
    lines: list[Any] = [(
        "Steps in an update", "Tokens a second", "A step, predicted (s)",
        "Copies not hidden, predicted (s)", "On the card (GiB)", "On the host (GiB)", "In (GiB)",
        "Out (GiB)",
    )]  # fmt: skip
    for row in (each for each in rows if "steps" in each):
        speed = (
            f"{row['tokens_per_second']:,.0f}, {'simulated' if row['is_simulated'] else 'measured'}"
        )
        times = (f"{row[each]:.2f}" for each in ("step_seconds", "unhidden_seconds"))
        lines.append((row["steps"], speed, *times, *(f"{row[e] / GIB:.1f}" for e in COLUMNS[-4:])))
    if any(row["job"] == "results" for row in rows):
        lines += [(), ("Results",), ("A small Llama has the plain run's weights",)]
    return lines


def main() -> int:
    parser = harness.parser("whole", __doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    args = parser.parse_args()
    if args.device == "cuda":
        offload.prepare_cuda(parser)
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
