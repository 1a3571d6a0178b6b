"""Let many objects pass as one tensor, through autograd or on the tape."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _torch


def bundled(contents: list[Any], nbytes: int) -> Tensor:
    """A *bundle* is on the meta device, and takes no memory itself. It has the size of its
    contents, which live as long as its storage does."""
    with _torch.modes_off(), _torch.function_modes_off():
        bundle = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        vars(bundle.untyped_storage())["contents"] = contents
    return bundle


def unbundled(storage: UntypedStorage) -> list[Any]:
    return vars(storage)["contents"]


def is_bundle(tensor: Tensor) -> bool:
    return tensor.is_meta and "contents" in vars(tensor.untyped_storage())
