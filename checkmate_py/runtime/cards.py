"""What a step on CUDA must allow for: new streams and threads, CUDA graphs, and several cards."""

import warnings

import torch
from torch import nn

from .. import _torch, progress
from ..budget import format_bytes
from ..costs import allocator, threads
from ..errors import UnsupportedError
from ..plan import Plan
from ..planner import Planner


def warm_up_for(module: nn.Module) -> None:
    """Let the libraries take their lasting memory before the first call, planned or not."""
    weights = (each for each in module.parameters() if not isinstance(each, _torch.FakeTensor))
    if cards := list(dict.fromkeys(each.device for each in weights if each.is_cuda)):
        check_may_plan()
        allocator.refresh()
        threads.warm_up(cards)


def check_may_plan() -> None:
    if _recording_cuda_graph():
        raise UnsupportedError(
            "cannot plan during CUDA graph capture, since planning runs kernels and waits for them."
            " Run one such step before the capture, as its warm-up does."
        )


def plan_for_this_step(plan: Plan, planner: Planner, taken_before: int) -> Plan:
    """`plan`, unless cuBLAS's memory for a new stream or thread leaves too little room for it.

    `taken_before` is `threads.taken_bytes()` when the call began.
    """
    cards = plan._prepared.table.cards
    if _recording_cuda_graph():
        if plan._program.replays:
            raise UnsupportedError(
                "CUDA graph capture cannot hold this plan, which saves the random state in order to"
                " replay dropout: a graph would replay one mask for ever. Train without CUDA"
                " graphs, or without dropout."
            )
        return plan
    if len(cards) > 1 and any(
        torch.cuda.current_stream(each) != torch.cuda.default_stream(each) for each in cards
    ):
        raise UnsupportedError(
            "a model that is spread over several devices can be planned only on their default"
            " streams. Leave torch.cuda.stream out, or plan each device's part by itself."
        )
    threads.warm_up(cards)
    taken = threads.taken_bytes() - taken_before
    if plan.peak_bytes + taken <= plan.budget_bytes or not taken:
        return plan
    with progress.shown():
        tighter = planner.tighter(plan, taken)
    if tighter is None:
        warnings.warn(
            f"checkmate_py: cuBLAS took {format_bytes(taken)} for good in this first step on a new"
            f" stream or thread, so the step may take {format_bytes(plan.peak_bytes + taken)},"
            " which is over the budget. Later steps will not. To avoid it, call solve on that"
            " stream and thread, with the module on its card.",
            stacklevel=2,
        )
    return tighter or plan


def _recording_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
