"""Blocks: calls that stand in a live step as one operator, though they run many."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from .step import Step


class Kind(StrEnum):
    """What has made a call a block."""

    CHECKPOINT = "checkpoint"
    FUNCTION = "custom function"
    COMPILED = "torch.compile"
    LAYER = "layer"


class BlockOp:
    """The operator of a block, named for its module or function."""

    def __init__(self, name: str, kind: Kind, has_graphs: bool) -> None:
        self.__name__ = self.__qualname__ = "".join(c if c.isalnum() else "_" for c in name)
        self.way = "a graph" if kind is Kind.LAYER else f"your {kind}"
        if kind is Kind.CHECKPOINT and has_graphs:
            self.way += ", with graphs"

    def __call__(self, *tensors: Any) -> None:
        """It only stands for the block, in a graph that is made for reading."""


@dataclass(frozen=True, eq=False)
class StepWithBlocks(Step):
    """A step in which blocks may stand. `on_tape` has the name of each call that could not be
    one, with the reason, and `no_graph` that of each layer that could not be a graph."""

    on_tape: tuple[tuple[str, str], ...] = ()
    no_graph: tuple[tuple[str, str], ...] = ()


def has_blocks(step: Step) -> bool:
    return any(isinstance(call.op, BlockOp) for call in step.forward)
