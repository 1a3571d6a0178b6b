"""Plan a step with no planned module round it."""

from typing import Any

import torch
from torch import nn

from ..guards.guard import Invocation, volatile_sources
from ..ir.sizes import Sizes
from ..planning.prepared import Prepared
from ..runtime.cards import warm_up_for
from ..runtime.runner import capture_call, weights_among
from ..tracing.results import Wanted


def prepare(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted | None = None
) -> tuple[Prepared, Sizes]:
    """Capture one call as `solve` does, so that `solve` accepts its plans."""
    warm_up_for(module)
    with torch.inference_mode(False):
        invocation = Invocation.of(args, kwargs)
        captured, sources = capture_call(module, invocation, wanted=wanted)
        step = captured.step(captured.outcome.expected)
        volatile = volatile_sources(sources, captured.written)
        weights = weights_among(sources, invocation)
        return Prepared(step, volatile, captured.abstract, weights), Sizes()
