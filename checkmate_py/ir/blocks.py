"""Blocks: calls that stand in a live step as one operator, though they run many."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from .step import Step


class Kind(StrEnum):
    """What has made a call a block."""

    CHECKPOINT = "checkpoint"
    FUNCTION = "custom function"
    LAYER = "layer"


class BlockOp:
    """The operator of a block, named for its module or function."""

    def __init__(self, name: str, kind: Kind) -> None:
        self.__name__ = self.__qualname__ = "".join(c if c.isalnum() else "_" for c in name)
        self.kind = kind

    def __call__(self, *tensors: Any) -> None:
        """It only stands for the block, in a graph that is made for reading."""


@dataclass(frozen=True, eq=False)
class StepWithBlocks(Step):
    """A step in which blocks may stand. `on_tape` has the name of each checkpoint that could not
    be one, and the reason."""

    on_tape: tuple[tuple[str, str], ...] = ()


def has_blocks(step: Step) -> bool:
    return any(isinstance(call.op, BlockOp) for call in step.forward)
