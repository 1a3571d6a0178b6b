"""The names of the plan files in a cache folder."""

import hashlib
from typing import NamedTuple

from ..budget import Budget


class Key(NamedTuple):
    """All that a cached plan depends on. `host_bytes` is what it may offload, if it may."""

    fingerprint: str
    kernels: str
    environment: str
    budget: Budget
    solver: str
    costs: str
    time_limit: float
    seed: int
    may_tile: bool
    exact: bool | None
    fuses: bool
    host_bytes: int | None
    may_rewind: bool

    @property
    def file_name(self) -> str:
        """Users' folders are named by this very text, so a new part is added only where it is not
        at its default."""
        size, share = self.budget.size, self.budget.share
        parts = [
            *map(repr, (self.fingerprint, self.kernels, self.environment)),
            f"Budget(size={size!r}, share={share!r}, auto=False, card=None)",
            f"Options(solver={self.solver!r}, costs={self.costs!r},"
            f" time_limit={float(self.time_limit)!r}, seed={self.seed!r}, cache_dir=None)",
        ]
        if self.may_tile:
            parts.append(repr(self.exact))
        if self.fuses:
            parts.append("'fused'")
        if self.host_bytes is not None:
            parts.append(f"'offload {self.host_bytes}'")
        if self.may_tile and self.may_rewind:  # or it would take tiles where it could stay exact
            parts.append("'rewinding'")
        text = f"({', '.join(parts)})"
        return f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"
