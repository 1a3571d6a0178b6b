"""The devices that a live step runs on: its GPUs with their main streams, and those it refuses."""

import math

import torch
from torch import Tensor

from .. import _torch
from ..costs import allocator, available, threads
from ..errors import UnsupportedError

_WITH_FRAGMENTS = 1.5  # the most that a step is taken to reserve, over what it holds


class Cards:
    """The GPUs of one tape.

    A step's main streams are those that are current where the limit is entered. Its first operator
    does not show them, since FSDP2 begins by gathering weights on a stream of its own.

    Attributes:
        ready: Those that have been warmed up since the limit was last entered.
    """

    def __init__(self, used: set[torch.device]) -> None:
        """`used` has those that earlier steps have run on, and is added to."""
        self.used = used
        self.ready: set[torch.device] = set()
        self._main: list[torch.cuda.Stream] = []  # empty if CUDA had not started
        self._handles: list[int] = []
        self._most_bytes: dict[torch.device, int] = {}
        self._is_nearly_filled: bool | None = None

    def enter(self) -> list[torch.device]:
        """Note the main streams. Gives the GPUs that the step is expected to use."""
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        self._main = [torch.cuda.current_stream(index) for index in range(count)]
        self._handles = [each.cuda_stream for each in self._main]
        self.ready.clear()
        self._most_bytes.clear()
        self._is_nearly_filled = None
        return list(self.used)

    def have_room(self, nbytes: int) -> bool:
        """Whether each could give this much if none of its fragments were of use."""
        for card in self.used:
            if card not in self._most_bytes:
                self._most_bytes[card] = available.most_reserved_bytes(card)
        taken = ((_torch.allocated_bytes(e) + _torch.stranded_bytes(e), e) for e in self.used)
        return all(each + nbytes <= self._most_bytes[card] for each, card in taken)

    def is_nearly_filled_by(self, nbytes: float) -> bool:
        """Whether fragments could matter to a step that takes this much. It is asked once."""
        if self._is_nearly_filled is None and nbytes < math.inf:
            self._is_nearly_filled = not self.have_room(int(_WITH_FRAGMENTS * nbytes))
        return bool(self._is_nearly_filled)

    def is_on_side_stream(self) -> bool:
        if not self._handles:  # the handle of a default stream is zero
            self._handles = [0] * torch.cuda.device_count()
        return self._handles != _torch.current_streams(len(self._handles))

    def warm_up(self, card: torch.device) -> int:
        """Gives the bytes that cuBLAS has taken for good, if this thread or stream is new to it."""
        if card not in self.used:
            allocator.refresh()  # reading the settings again takes a snapshot of every block
            self.used.add(card)
        self.ready.add(card)
        taken = threads.taken_bytes()
        main = self._main[card.index] if self._main else torch.cuda.default_stream(card)
        with torch.cuda.device(card), torch.cuda.stream(main):
            threads.warm_up([card])
        return threads.taken_bytes() - taken


def check(tensor: Tensor) -> None:
    """Refuse a tensor that takes memory where a live step counts none."""
    if tensor.device.type not in ("cpu", "cuda", "meta") and not is_fake(tensor):
        raise unsupported(tensor.device.type)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _torch.FakeTensor)


def unsupported(kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot hold a step on the device {kind!r} to a budget: checkmate_py counts memory only on"
        " the CPU and on CUDA. Move the model to one of those, or run it without checkmate_py."
    )
