"""What live mode costs: work beside the graph's, and time beside eager's and checkpointing's."""

import argparse
import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import flop_registry

import checkmate_py

from . import harness, measuring, models, showing
from .harness import Figures, Log
from .overhead import AT_CHECKPOINTINGS_PEAK

COLUMNS = harness.CHECK_COLUMNS
draw, summarize = showing.draw_checks, showing.checks_table
_FLOPS_PER_BYTE = 10
_NO_LIMIT = "1000GiB"


class _Work(TorchDispatchMode):
    """Prices each operator that really runs by a roofline, which has none of a clock's noise."""

    def __init__(self) -> None:
        super().__init__()
        self.total = self.operators = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs := kwargs or {})), op.__name__
        self.operators += 1
        if not (op.is_view or "empty" in name or "_unsafe_view" in name):
            flops, formula = 0, flop_registry.get(op.overloadpacket)
            if "attention_for_cpu" in name:
                query = args["backward" in name]
                flops = (10 if "backward" in name else 4) * query.numel() * query.shape[-2]
            elif formula is not None:
                flops = formula(*args, **kwargs, out_val=result)
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            self.total += max(flops, _FLOPS_PER_BYTE * sum(each.nbytes for each in tensors))
        return result


def _work(module: nn.Module, inputs: Any) -> _Work:
    with _Work() as counter:
        measuring.train_step(module, inputs)
    return counter


def _rounds(modules: dict[str, Any], inputs: Any, count: int) -> measuring.Rounds[str]:
    for module in 3 * list(modules.values()):  # a live step is planned from those before it
        measuring.train_step(module, inputs)
    return measuring.Rounds(modules, inputs, count)


def _at_half(name: str, args: argparse.Namespace) -> Figures:
    module, inputs, _ = models.build(name, harness.model_size(args), args.device)
    budget = int((0.9 if args.quick else 0.5) * measuring.step_peak_bytes(module, inputs))
    eager, limit = _work(module, inputs).total, 1 if args.quick else 5
    for mode in "graph", "live":
        options: Any = {"mode": mode, "costs": "estimate", "time_limit": limit}
        planned = checkmate_py.solve(module, budget, example_inputs=inputs, **options)
        peaks = [measuring.step_peak_bytes(planned, inputs, warm_up=False) for _ in range(2)]
        if max(peaks) > budget:
            raise AssertionError(f"{mode} peaks at {peaks} bytes, over its budget of {budget}")
        yield f"extra work, {mode}", 100 * (_work(planned, inputs).total / eager - 1), "%"


class _Limited(nn.Module):
    def __init__(self, module: nn.Module, budget: int | str, **options: Any) -> None:
        super().__init__()
        self.inner, self.limit = module, checkmate_py.within(budget, time_limit=5, **options)

    def forward(self, *inputs: Any) -> Any:
        with self.limit:
            return self.inner(*inputs)


def _check_peak(module: nn.Module, inputs: Any, budget: int) -> None:
    if (peak := measuring.step_peak_bytes(module, inputs, warm_up=False)) > budget:
        raise AssertionError(f"it peaks at {peak} bytes, over its budget of {budget}")


def _times(name: str, args: argparse.Namespace) -> Figures:
    workload = models.build(name, harness.model_size(args), args.device)
    module, inputs, _ = workload
    modules = {"eager": module, "roomy": _Limited(module, _NO_LIMIT)}
    if not args.quick:
        modules["by hand"] = models.with_block_checkpoints(workload).module
        budget = measuring.step_peak_bytes(modules["by hand"], inputs)
        modules["tight"] = _Limited(module, budget)
    rounds = _rounds(modules, inputs, 2 if args.quick else 9)
    yield "time with nothing to drop", rounds.ratio("roomy", "eager"), "over eager's"
    if not args.quick:
        _check_peak(modules["tight"], inputs, budget)
        yield AT_CHECKPOINTINGS_PEAK, rounds.ratio("tight", "by hand"), "over checkpointing's"


def _fused(name: str, args: argparse.Namespace) -> Figures:
    """The peer compiles each block, and checkpoints that."""
    workload = models.build(name, harness.model_size(args), args.device)
    peer = copy.deepcopy(workload.module)
    for block in (each for each in peer.modules() if type(each).__name__ in workload.blocks):
        compiled = torch.compile(block.forward, dynamic=False)
        block.forward = partial(checkpoint, compiled, use_reentrant=False)
    budget = measuring.step_peak_bytes(peer, workload.inputs)
    ours = _Limited(workload.module, budget, fuse=True)
    rounds = _rounds({"peer": peer, "ours": ours}, workload.inputs, 9)
    _check_peak(ours, workload.inputs, budget)
    yield "fused time", rounds.ratio("ours", "peer"), "over compiled checkpointing's"


def _save_products(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_saved = op.overloadpacket in flop_registry
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


def _per_operator(name: str, args: argparse.Namespace) -> Figures:
    """At tiny shapes the time is all overhead."""
    module, inputs, _ = models.build(name, "tiny", args.device)
    contexts = partial(create_selective_checkpoint_contexts, _save_products)

    class Selective(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, *given: Any) -> Any:
            return checkpoint(module, *given, use_reentrant=False, context_fn=contexts)

    options: Any = {"mode": "live", "costs": "estimate", "time_limit": 1 if args.quick else 5}
    modules = {
        "eager": module,
        "selective checkpointing": Selective(),
        "the tape, keeping all": checkmate_py.solve(module, _NO_LIMIT, **options),
        "the tape, at its lowest peak": checkmate_py.solve(module, "min", "anneal", **options),
    }
    rounds, work = _rounds(modules, inputs, 3 if args.quick else 40), _work(module, inputs)
    for key in list(modules)[1:]:
        yield key, rounds.extra_seconds(key, "eager").scaled(1e6 / work.operators), "µs"


_CHECKS = {
    "work": (_at_half, models.NAMES),
    "time": (_times, models.NAMES),
    "fused": (_fused, ("llama", "vit")),
    "operator": (_per_operator, ("llama", "gpt2", "resnet50")),
}


def measure(args: argparse.Namespace, log: Log) -> None:
    for key in args.checks or [e for e in _CHECKS if not (args.quick and e == "fused")]:
        check, names = _CHECKS[key]
        for name in args.models or (("llama",) if args.quick else names):
            with log.attempt(check=key, model=name):
                log.add_figures(name, check(name, args))


def main() -> int:
    parser = harness.parser("live", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    parser.add_argument("--checks", nargs="+", choices=_CHECKS, help="default: all")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
