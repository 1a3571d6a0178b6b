"""Plans on disk: versioned JSON that holds only numbers and names, so loading executes nothing.

`offload` holds the link's bytes in a millisecond, the host's share, whether the link was measured,
and the host's peak. `tile_edition` is that of the rules which found the tiles, and 0 if it is left
out. `fused` holds choices, and no code.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from ..budget import bounded
from ..costs.link import Link
from ..costs.table import Costs, Prices
from ..errors import InputError
from ..files import read_bounded, write_atomically
from ..passes.tiles import Choice, Tiling
from ..solvers import Result
from .upgrades import VERSION, PlanBody, upgraded

FORMAT = "checkmate_py plan"
LIVE = "live:"  # how the fingerprint of a live plan begins
LIVE_WITH_BLOCKS = f"{LIVE}blocks:"
LIVE_IN_TILES = f"{LIVE_WITH_BLOCKS}tiles:"  # its steps take tiles wherever those may be needed
MAX_FILE_BYTES = 64 * 2**20

_FIRST_TEXTS = ("fingerprint", "environment", "costs", "solver")
_TEXTS = (*_FIRST_TEXTS, "kernels")
_NUMBERS = ("budget_bytes", "baseline_peak_bytes", "peak_bytes", "total_cost_ns", "lower_bound_ns")
_LISTS = ("schedule", "cost_ns", "workspace_bytes", "buffer_bytes", "restrided")
# Each of these is there only if the plan has that part.
_OPTIONAL_LISTS = ("early", "tile_lengths", "tile_edition", "fused", "offload")
_KEYS = (*_TEXTS, *_NUMBERS, *_LISTS, *_OPTIONAL_LISTS, "bands", "may_be_stale")


@dataclass(frozen=True)
class StoredPlan:
    """A plan apart from its step, as it is kept in a file, a cache or a pickle.

    Its schedule is valid for any step with the same `fingerprint`. Its workspace holds only where
    `kernels` and `environment` are the same too.

    Attributes:
        origin: How an error names it.
        fused: Whether channels go last, and then whether each group runs compiled. If it has only
            the first, the groups are yet to be chosen.
        may_be_stale: Whether we may have outdated it since it was made. If it does not suit the
            step, it is then replaced with a warning, where another would be refused.
    """

    fingerprint: str
    environment: str
    costs: Costs
    prices: Prices
    result: Result
    budget_bytes: int
    baseline_peak_bytes: int
    origin: str = "the given plan"
    kernels: str = ""
    tiling: Tiling | None = None
    fused: tuple[int, ...] | None = None
    may_be_stale: bool = False

    @property
    def mode(self) -> str:
        return "live" if self.fingerprint.startswith(LIVE) else "graph"


def write(stored: StoredPlan, path: str | os.PathLike[str]) -> None:
    content = f"{json.dumps(to_document(stored))}\n".encode()
    write_atomically(path, content, f"the plan file {path}")


def read(path: str | os.PathLike[str]) -> StoredPlan:
    origin = f"the plan file {path}"
    content = read_bounded(path, MAX_FILE_BYTES, origin)
    try:
        document = json.loads(content, parse_float=bounded(float), parse_int=bounded(int))
    except InputError as error:
        raise InputError(f"{origin} is damaged: {error}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{origin} is damaged: it is empty, cut short or not JSON") from None
    return from_document(document, origin)


def to_document(stored: StoredPlan) -> dict[str, Any]:
    """The plan in the current format, as JSON's own types."""
    body = _to_body(stored)
    return {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), **body}


def from_document(document: object, origin: str) -> StoredPlan:
    """Check a plan in any format that has been released, and upgrade it. Errors name `origin`."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{origin} is damaged, or is not a plan: plan.save() writes one")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{origin} has the newer format version {version}, and this release reads up to"
            f" {VERSION}: upgrade checkmate_py, or plan again"
        )
    body = {key: document[key] for key in _KEYS if key in document}
    is_whole = _well_formed(body) and _checksum(body) == document.get("checksum")
    if not isinstance(version, int) or version < 1 or not is_whole:
        raise InputError(f"{origin} is damaged: its contents do not match its checksum")
    return _from_body(upgraded(body, version), origin)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _well_formed(body: PlanBody) -> bool:
    """It is asked before any upgrade, so only the keys of version 1 are required."""
    return (
        all(isinstance(body.get(key, ""), str) for key in _TEXTS)
        and body.keys() >= {*_FIRST_TEXTS, *_NUMBERS, *_LISTS}
        and body["costs"] in ("profile", "estimate")
        and all(_is_count(body[key]) for key in _NUMBERS)
        and all(_are_counts(body.get(key, [])) for key in (*_LISTS, *_OPTIONAL_LISTS))
        and ("bands" in body) == ("early" in body) == ("tile_lengths" in body)
        and ("offload" not in body or len(body["offload"]) == len(Link._fields) + 1)
        and isinstance(bands := body.get("bands", []), list)
        and all(map(_is_band, bands))
    )


def _are_counts(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_count, value))


def _is_band(value: object) -> bool:
    is_shaped = isinstance(value, list) and len(value) == len(Choice._fields)
    return is_shaped and all(map(_are_counts, [value[:3], *value[3:]])) and bool(value[3])  # type: ignore[index]


def _tiling(body: PlanBody) -> Tiling | None:
    if "bands" not in body:
        return None
    edition = max(body.get("tile_edition", ()), default=0)
    bands = (Choice(a, b, c, tuple(wide), tuple(whole)) for a, b, c, wide, whole in body["bands"])
    return Tiling(tuple(body["early"]), tuple(bands), tuple(body["tile_lengths"]), edition)


def _checksum(body: PlanBody) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _to_body(stored: StoredPlan) -> PlanBody:
    prices, result = stored.prices, stored.result
    body: PlanBody = {
        "fingerprint": stored.fingerprint,
        "kernels": stored.kernels,
        "environment": stored.environment,
        "costs": stored.costs,
        "solver": result.solver,
        "budget_bytes": stored.budget_bytes,
        "baseline_peak_bytes": stored.baseline_peak_bytes,
        "peak_bytes": result.peak,
        "total_cost_ns": result.cost,
        "lower_bound_ns": result.lower_bound,
        "schedule": result.schedule,
        "cost_ns": prices.cost_ns,
        "workspace_bytes": prices.workspace_bytes,
        "buffer_bytes": prices.buffer_bytes,
        "restrided": sorted(prices.restrided),
    }
    if (tiling := stored.tiling) is not None:
        body |= {"early": tiling.early, "bands": tiling.bands, "tile_lengths": tiling.lengths}
        body |= {"tile_edition": [tiling.edition]} if tiling.edition else {}
    if stored.fused is not None:
        body["fused"] = stored.fused
    if prices.link is not None:
        body["offload"] = [*map(int, prices.link), result.host_peak]
    if stored.may_be_stale:
        body["may_be_stale"] = True
    return dict(json.loads(json.dumps(body)))  # with lists for tuples, as it will be read


def _from_body(body: PlanBody, origin: str) -> StoredPlan:
    schedule, cost_ns, workspace, buffers, restrided = (tuple(body[key]) for key in _LISTS)
    budget, baseline, peak, cost, bound = (body[key] for key in _NUMBERS)
    rate, capacity, is_measured, host_peak = body.get("offload", (0, 0, 0, 0))
    link = Link(rate, capacity, bool(is_measured)) if "offload" in body else None
    return StoredPlan(
        body["fingerprint"],
        body["environment"],
        body["costs"],
        Prices(cost_ns, workspace, buffers, frozenset(restrided), link),
        Result(schedule, peak, cost, bound, body["solver"], host_peak),
        budget,
        baseline,
        origin,
        body.get("kernels", ""),
        _tiling(body),
        tuple(body["fused"]) if "fused" in body else None,
        bool(body.get("may_be_stale")),
    )
