"""Watch a call run on the tape, to learn whether it can be a block and what it then takes."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..ir import streams
from ..tracing.refusal import users_line
from .conditions import Conditions, moves_statistics
from .demands import Demand
from .ending import Ending
from .keys import Arguments
from .profiles import Profile
from .traits import Traits
from .values import Cell

_ITEM = torch.ops.aten._local_scalar_dense.default
_CALLERS = "torch.nn.modules.module", "torch.utils.checkpoint"


class Survey:
    """Is told of each operator and module of one call. Its own values are numbered from `first`.

    Attributes:
        objection: Why the call's Python may not be rerun, as a clause with its line.
        outside: By storage, a tensor for each that it read and did not make.
        ending: What it has read since autograd last saved a tensor.
        is_steady: No size in it has depended on a tensor's values.
        checkpoints: How many of the user's it has called.
        reads_statistics: It runs a norm in eval mode.
        has_a_graph: The call is one of a layer that has been captured.
    """

    def __init__(self, first: int, conditions: Conditions, uses_fsdp: bool) -> None:
        self.first, self._conditions = first, conditions
        self.objection: str | None = None
        self.outside: dict[int, Tensor] = {}
        self.ending = Ending()
        self.demands: list[Demand] = []
        self.is_steady, self.uses_fsdp, self.reads_statistics = True, uses_fsdp, False
        self.checkpoints, self.has_a_graph = 0, False
        self._statistics: set[int] = set()
        self._trained: dict[int, int] = {}
        self._positions = streams.positions()

    @property
    def trained_bytes(self) -> int:
        return sum(self._trained.values())

    def object_to(self, cause: str) -> None:
        self.objection = self.objection or f"{cause}{users_line()}"

    def add_block(self, inner: Profile) -> None:
        """It has run inside the call, and had a survey of its own."""
        self.demands += inner.demand.parts
        self.is_steady &= inner.is_steady
        self.reads_statistics |= inner.reads_statistics
        self.outside |= {_torch.storage_id(each): each for each in inner.living_weights()}

    def before_module(self, module: nn.Module) -> None:
        self._conditions.add([module])
        self.uses_fsdp |= _torch.has_fsdp_hooks(module)
        if moves_statistics(module):
            self._statistics.update(map(_torch.storage_id, module.buffers(recurse=False)))
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            self.object_to("it makes its weights at its first call")

    def before_operator(
        self,
        traits: Traits,
        args: tuple[Any, ...],
        given: Arguments,
        cells: list[Cell],
        written: dict[Cell, Tensor],
    ) -> None:
        older = [
            (cell, tensor)
            for cell, tensor in zip(cells, given.tensors, strict=True)
            if cell.value.number < self.first and _torch.storage_id(tensor) not in self._statistics
        ]
        if (older or traits.is_asynchronous) and is_fsdp_at_work():
            self.uses_fsdp = True
            return
        for cell, tensor in older:
            if _torch.is_weight(tensor) and (weight := _torch.base_of(tensor)).requires_grad:
                self._trained[id(weight)] = weight.nbytes
            if cell in written:
                self.object_to("it edits a tensor that it did not make")
            elif cell.is_foreign or (cell.is_exposed and cell.value.number < 0):
                self.object_to("it reads a tensor that NumPy or another process may refill")
            elif not (self.uses_fsdp and (cell.is_lent or _torch.is_weight(tensor))):
                key = _torch.storage_id(tensor)
                self.ending.tensors[key] = self.outside.setdefault(key, _torch.base_of(tensor))
        if traits.is_pointwise:
            self.ending.add_numbers((*args, *given.kwargs.values()))
        self.reads_statistics |= bool(traits.known.without_statistics) and not args[5]
        if traits.is_asynchronous:
            self.object_to("it uses a collective or another stream")
        if any(isinstance(each, torch.Generator) for each in (*args, *given.kwargs.values())):
            self.object_to("it draws from a generator of its own")
        if traits.name == "aten._cudnn_rnn.default":
            self.object_to("it runs a cuDNN RNN, which keeps a random state of its own")
        reads_values = traits.depends_on_values(args) and isinstance(traits.op, _torch.OpOverload)
        goes_to_host = given.on_card and str(given.kwargs.get("device")) == "cpu"
        if reads_values or goes_to_host or (given.on_card and traits.op is _ITEM):
            self.is_steady = False

    def end(self) -> None:
        if streams.positions() != self._positions:
            self.object_to("Python's or NumPy's generator was drawn from while it ran")


def is_fsdp_at_work() -> bool:
    """Whether FSDP itself has made the call that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (name := frame.f_globals.get("__name__")) not in _CALLERS:
        if _torch.is_fsdps(name):
            return True
        frame = frame.f_back
    return False
