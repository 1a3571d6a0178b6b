"""What a step on CUDA must allow for: new streams and threads, CUDA graphs, and several cards."""

import torch
from torch import nn

from .. import _torch
from ..costs import allocator, threads
from ..errors import UnsupportedError
from ..planning.solution import Solution


def warm_up_for(module: nn.Module) -> list[torch.device]:
    """Let the libraries take their lasting memory before the first call, planned or not.

    Returns the cards that the module is on.
    """
    weights = (each for each in module.parameters() if not isinstance(each, _torch.FakeTensor))
    if cards := list(dict.fromkeys(each.device for each in weights if each.is_cuda)):
        check_may_plan()
        allocator.refresh()
        threads.warm_up(cards)
    return cards


def check_may_plan() -> None:
    if _recording_cuda_graph():
        raise UnsupportedError(
            "cannot plan during CUDA graph capture, since planning runs kernels and waits for them."
            " Run one such step before the capture, as its warm-up does."
        )


def ready_for_step(plan: Solution) -> None:
    """Refuse what the plan cannot do here and now, and warm up a new stream or thread."""
    cards = plan.prepared.table.cards
    if _recording_cuda_graph():
        if plan.result.host_peak:
            raise UnsupportedError(
                "CUDA graph capture cannot hold this plan, whose host memory is lent anew at each"
                " step. Train without CUDA graphs, or without offload."
            )
        if plan.executable.replays:
            raise UnsupportedError(
                "CUDA graph capture cannot hold this plan, which saves the random state in order to"
                " replay dropout: a graph would replay one mask for ever. Train without CUDA"
                " graphs, or without dropout."
            )
        return
    if len(cards) > 1 and any(
        torch.cuda.current_stream(each) != torch.cuda.default_stream(each) for each in cards
    ):
        raise UnsupportedError(
            "a model that is spread over several devices can be planned only on their default"
            " streams. Leave torch.cuda.stream out, or plan each device's part by itself."
        )
    threads.warm_up(cards)


def reserve_host(plan: Solution) -> None:
    """Have the host memory that a step will need, or raise before it begins."""
    if plan.pool is not None and not plan.prepared.abstract:
        plan.pool.reserve(plan.result.host_peak)


def _recording_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
