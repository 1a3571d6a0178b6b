"""Capture a step with no planned module round it."""

from typing import Any

import torch
from torch import nn

from ..budget import Budget
from ..guards.guard import Invocation
from ..ir.sizes import Sizes
from ..planning.plans import Planner
from ..planning.prepared import Prepared
from ..planning.request import Request
from ..runtime.graphs import Change, Graphs
from ..tracing.results import Wanted


def prepare(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: Wanted | None = None
) -> tuple[Prepared, Sizes]:
    """Capture one call as `solve` does, so that `solve` accepts its plans."""
    graphs = Graphs(module, Planner(Request(Budget(), outputs=wanted)), wanted)
    with torch.inference_mode(False):
        return graphs.step(graphs.capture(Invocation.of(args, kwargs), Change()).slot)
