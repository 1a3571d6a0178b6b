"""A fused group, which is one operator to the rest of the planner."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from .step import Step


@dataclass(frozen=True)
class Group:
    """An operator that does the work of the calls in `body`, with nothing between them in memory.

    Its arguments are the values of the body's symbols, as a list, and then the body's sources. It
    returns the body's outputs, and may edit one source. `code` says the same as Python, and is what
    Inductor compiles. Groups with the same code are equal, so the layers of a model share one price
    and one kernel.

    `run` and `is_compiled` are None until the group has been given either a kernel, which is for
    one `machine`, or its own calls to make one by one.
    """

    name: str
    code: str = field(repr=False)
    body: Step = field(compare=False, repr=False)
    is_compiled: bool | None = None
    machine: Hashable = field(default=None, repr=False)
    run: Callable[..., Any] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["__name__"] = self.name
        if self.run is not None:
            self.run.__name__ = self.name  # for the nodes of a lowered graph
