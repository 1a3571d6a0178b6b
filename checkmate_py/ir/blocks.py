"""Blocks: calls that stand in a live step as one operator, though they run many."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from .step import Step


class Kind(StrEnum):
    """What has made a call a block."""

    CHECKPOINT = "checkpoint"
    FUNCTION = "custom function"
    COMPILED = "torch.compile"
    LAYER = "layer"


class Graph(NamedTuple):
    """How a layer's graph differs from eager's operators."""

    is_tiled: bool = False
    is_fused: bool = False


class BlockOp:
    """The operator of a block, named for its module or function. `spared_bytes` is how much less it
    is recorded to hold than eager would."""

    def __init__(self, name: str, kind: Kind, graphs: Graph | None, spared_bytes: int = 0) -> None:
        self.spared_bytes = spared_bytes
        self.__name__ = self.__qualname__ = re.sub(r"\W", "_", name)
        self.is_tiled, self.is_fused = graphs or Graph()
        if kind is Kind.LAYER:
            self.way = "a fused graph" if self.is_fused else "a graph"
            self.way += " with tiles" if self.is_tiled else ""
        else:
            self.way = f"your {kind}" if graphs is None else f"your {kind}, with graphs"

    def __call__(self, *tensors: Any) -> None:
        """It only stands for the block, in a graph that is made for reading."""


def tier(*tensors: Any) -> None:
    """Stands for the calls that make one tier of what a layer saves."""


def results(*tensors: Any) -> None:
    """Stands for the calls that a layer makes after all that it saves."""


@dataclass(frozen=True, eq=False)
class StepWithBlocks(Step):
    """A step in which blocks may stand. `on_tape` has the name of each call that could not be
    one, with the reason, and `no_graph` that of each layer that could not be a graph. If it
    `needs_tiles`, it was recorded after a step had not fitted without."""

    on_tape: tuple[tuple[str, str], ...] = ()
    no_graph: tuple[tuple[str, str], ...] = ()
    needs_tiles: bool = False
