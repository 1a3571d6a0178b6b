"""Bring the contents of a plan that an earlier release wrote up to today's format.

To change the format, add a step here from the current version, and raise `VERSION`.
"""

from collections.abc import Callable
from typing import Any

VERSION = 6

PlanBody = dict[str, Any]


def upgraded(body: PlanBody, version: int) -> PlanBody:
    for earlier in range(version, VERSION):
        for step in _STEPS_FROM[earlier]:
            body = step(body)
    return body


def _without_kernels(body: PlanBody) -> PlanBody:
    """Version 1 has no hash of the kernels, and rewrites and prices have been mended since."""
    return body | {"kernels": "", "may_be_stale": True}


def _without_forecast(body: PlanBody) -> PlanBody:
    """A live plan that was made from a capture has a schedule that no real step can follow."""
    if body["fingerprint"].startswith("live:forecast:"):
        return body | {"schedule": []}
    return body


def _without_products(body: PlanBody) -> PlanBody:
    """On the CPU, `fused` had a flag for each matrix product among those of the groups, for whether
    it went by way of oneDNN. Only the step tells the two apart, so the groups are chosen again.

    The schedule holds either way, but torch's own products may need more workspace.
    """
    is_on_cpu = body["environment"].endswith(", None)")  # a card's ends with its allocator
    if "fused" in body and is_on_cpu:
        return body | {"fused": body["fused"][:1], "may_be_stale": True}
    return body


_STEPS_FROM: dict[int, tuple[Callable[[PlanBody], PlanBody], ...]] = {
    1: (_without_kernels,),
    2: (),  # version 3 only added the keys of tiles
    3: (),  # version 4 only added `fused` and `offload`
    4: (_without_forecast, _without_products),
    5: (),  # version 6 only added `tile_edition`
}
