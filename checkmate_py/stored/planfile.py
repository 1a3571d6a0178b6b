"""Plans on disk: versioned JSON that holds only numbers and names, so loading executes nothing."""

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

FORMAT, VERSION = "checkmate_py plan", 4
# How the fingerprint of a live plan begins: one from a recorded step, and one from a capture.
LIVE, FORECAST = "live:", "live:forecast:"
MAX_FILE_BYTES = 64 * 2**20

_TEXTS = ("fingerprint", "kernels", "environment", "costs", "solver")
_NUMBERS = ("budget_bytes", "baseline_peak_bytes", "peak_bytes", "total_cost_ns", "lower_bound_ns")
_LISTS = ("schedule", "cost_ns", "workspace_bytes", "buffer_bytes", "restrided")
_OF_TILES = ("early", "bands", "tile_lengths")
_OF_VERSION_4 = ("fused", "offload")  # lists of counts, each there only if the plan has that part


@dataclass(frozen=True)
class StoredPlan:
    """A plan apart from its step. `origin` is how an error names it.

    Its schedule is valid for any step with the same `fingerprint`. Its workspace holds only where
    `kernels` and `environment` are the same too. Format version 1 has no `kernels`.
    Version 3 adds a `tiling`. Version 4 adds `fused`, the places of the kernels that are kept in a
    fused step, and `offload`, the link and then the host's peak. A plan is written in the earliest
    version that holds it, which more releases read.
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

    @property
    def mode(self) -> str:
        return "live" if self.fingerprint.startswith(LIVE) else "graph"


def write(stored: StoredPlan, path: str | os.PathLike[str]) -> None:
    prices, result = stored.prices, stored.result
    body: dict[str, Any] = {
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
    if stored.fused is not None:
        body["fused"] = stored.fused
    if prices.link is not None:
        body["offload"] = [*map(int, prices.link), result.host_peak]
    version = 4 if body.keys() & _OF_VERSION_4 else 3 if tiling else 2
    document = {"format": FORMAT, "version": version, "checksum": _checksum(body), **body}
    write_atomically(path, f"{json.dumps(document)}\n".encode(), f"the plan file {path}")


def read(path: str | os.PathLike[str]) -> StoredPlan:
    origin = f"the plan file {path}"
    content = read_bounded(path, MAX_FILE_BYTES, origin)
    try:
        document = json.loads(content, parse_float=bounded(float), parse_int=bounded(int))
    except InputError as error:
        raise InputError(f"{origin} is damaged: {error}") from None
    except (ValueError, RecursionError):
        raise InputError(f"{origin} is damaged: it is empty, cut short or not JSON") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{origin} is damaged, or is not a plan: plan.save() writes one")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{origin} has the newer format version {version}, and this release reads up to"
            f" {VERSION}: upgrade checkmate_py, or plan again"
        )
    texts = [key for key in _TEXTS if key != "kernels" or version != 1]
    parts = list(_OF_TILES) if version == 3 or (version == 4 and "bands" in document) else []
    parts += [key for key in _OF_VERSION_4 if version == 4 and key in document]
    body = {key: document.get(key) for key in (*texts, *_NUMBERS, *_LISTS, *parts)}
    is_whole = _well_formed(body) and _checksum(body) == document.get("checksum")
    if version not in (1, 2, 3, 4) or not is_whole:
        raise InputError(f"{origin} is damaged: its contents do not match its checksum")
    return _from_body(body, origin)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _well_formed(body: dict[str, Any]) -> bool:
    lists = *_LISTS, "early", "tile_lengths", *_OF_VERSION_4
    return (
        all(isinstance(body.get(key, ""), str) for key in _TEXTS)
        and body["costs"] in ("profile", "estimate")
        and all(_is_count(body[key]) for key in _NUMBERS)
        and all(_are_counts(body.get(key, [])) for key in lists)
        and ("offload" not in body or len(body["offload"]) == len(Link._fields) + 1)
        and isinstance(bands := body.get("bands", []), list)
        and all(map(_is_band, bands))
    )


def _are_counts(value: object) -> bool:
    return isinstance(value, list) and all(map(_is_count, value))


def _is_band(value: object) -> bool:
    is_shaped = isinstance(value, list) and len(value) == len(Choice._fields)
    return is_shaped and all(map(_are_counts, [value[:3], *value[3:]])) and bool(value[3])  # type: ignore[index]


def _tiling(body: dict[str, Any]) -> Tiling | None:
    if "bands" not in body:
        return None
    bands = (Choice(a, b, c, tuple(wide), tuple(whole)) for a, b, c, wide, whole in body["bands"])
    return Tiling(tuple(body["early"]), tuple(bands), tuple(body["tile_lengths"]))


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _from_body(body: dict[str, Any], origin: str) -> StoredPlan:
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
    )
