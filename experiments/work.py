"""Count the work of a real step, which has none of a clock's noise."""

from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from . import measuring

_FLOPS_PER_BYTE = 10


class Work(TorchDispatchMode):
    """Prices each operator that really runs by a roofline."""

    def __init__(self) -> None:
        super().__init__()
        self.total = self.operators = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs := kwargs or {})), op.__name__
        self.operators += 1
        if not (op.is_view or "empty" in name or "_unsafe_view" in name):
            flops, formula = 0, flop_registry.get(op.overloadpacket)
            if "attention_for_cpu" in name:
                query = args["backward" in name]
                flops = (10 if "backward" in name else 4) * query.numel() * query.shape[-2]
            elif formula is not None:
                flops = formula(*args, **kwargs, out_val=result)
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs, result)))
            self.total += max(flops, _FLOPS_PER_BYTE * sum(each.nbytes for each in tensors))
        return result


def counted(module: nn.Module, inputs: Any) -> Work:
    with Work() as counter:
        measuring.train_step(module, inputs)
    return counter
