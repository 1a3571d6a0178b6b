"""Example inputs from the shapes that `make_fx` and `torch.export` leave on a graph."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch


def from_graph(module: nn.Module) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Uninitialized arguments, or None unless the graph fixes every one of them."""
    if not isinstance(module, torch.fx.GraphModule):
        return None
    flat = []
    for node in module.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, Tensor) and all(type(size) is int for size in value.shape):
            tracked = getattr(node.meta.get("tensor_meta"), "requires_grad", value.requires_grad)
            value = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            ).requires_grad_(tracked)
        elif type(value) not in (bool, int, float, str):
            return None
        flat.append(value)
    if not flat:
        return None
    call = _torch.structured_call(module, flat)
    if call is None:
        return tuple(flat), {}
    has_keywords = len(call) == 2 and type(call[0]) is tuple and type(call[1]) is dict
    return call if has_keywords else (tuple(call), {})
