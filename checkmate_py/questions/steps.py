"""Plan a step with no planned module round it."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..capture.guard import Invocation, volatile_sources
from ..capture.shapes import Sizes
from ..planner import Options, Priced, search
from ..prepared import Prepared
from ..runtime.runner import capture_call
from ..solvers import Result


def prepare(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Prepared, Sizes]:
    """Capture one call as `solve` does, so that `solve` accepts its plans."""
    with torch.inference_mode(False):
        captured, sources = capture_call(module, Invocation.of(args, kwargs))
        step = captured.step(captured.outcome.expected)
        volatile = volatile_sources(sources, captured.written)
        return Prepared(step, volatile, captured.abstract), Sizes()


def search_from(priced: Priced, budget: int, options: Options, start: Result | None) -> Result:
    """Search with `start` as the hint, and credit its methods for whatever it contributed."""
    if start is None:
        return search(priced, budget, options)._result
    found = search(priced, budget, options, start.schedule)._result
    methods = found.solver.replace("hint", start.solver).split("+")
    return replace(found, solver="+".join(dict.fromkeys(methods)))
