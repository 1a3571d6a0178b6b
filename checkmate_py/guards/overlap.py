"""Refuse a call in which an edit of one input should show through another tensor, and cannot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from .. import _torch
from ..ir import Step, written_sources
from ..tracing.refusal import refusal


def check_copied_inputs(step: Step, sources: Sequence[Tensor], copied: frozenset[int]) -> None:
    """Forward edits the `copied` sources as copies, which are written back only at its end."""
    for source in copied:
        storage = _torch.storage_id(sources[source])
        for other, tensor in enumerate(sources):
            if (
                other != source
                and _torch.storage_id(tensor) == storage
                and (other in copied or other in _affected(step, source))
                and np.shares_memory(_addresses(sources[source]), _addresses(tensor))
            ):
                raise refusal(
                    "forward edits an input in place, in autograd's sight, and then uses another"
                    " tensor that overlaps it",
                    "Pass the tensor that both are views of, and take the views in forward.",
                )


def _affected(step: Step, source: int) -> frozenset[int | None]:
    """The sources that forward writes, or reads once it has edited its copy of `source`."""
    calls = step.forward
    copy = next(call.made[0] for call in calls if call.refs[0].buffer.source == source)
    edits = (i for i, call in enumerate(calls) if any(old is copy for old, _ in call.writes))
    read = {ref.buffer.source for call in calls[next(edits, 0) :] for ref in call.refs}
    return written_sources(calls) | read


def _addresses(tensor: Tensor) -> Any:
    """An array whose bytes lie as the tensor's do in its storage. It must never be read."""
    width = tensor.element_size()
    offset = int(tensor.storage_offset()) * width
    start = as_strided(_ORIGIN, (offset + 1,), (1,))[offset:]
    return as_strided(start, (*tensor.shape, width), (*(s * width for s in tensor.stride()), 1))


_ORIGIN = np.zeros(1, np.uint8)
