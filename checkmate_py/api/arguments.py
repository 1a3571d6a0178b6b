"""Read the module and the example call that every entry point takes."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _torch
from ..capture.trace import check_module
from ..errors import InputError
from ..runtime.planned import runner_of, warn_of_dropped_forward
from ..tracing.dry_run import Example
from ..tracing.refusal import RejectedCallError

M = TypeVar("M", bound=nn.Module)

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)


def plain_module(module: M, may_be_live: bool = False) -> M:
    """The module to capture: `module` itself, or its original if it is a planned one."""
    if isinstance(module, torch.export.ExportedProgram):
        raise InputError("cannot plan an ExportedProgram itself: pass its .module()")
    if not isinstance(module, nn.Module):
        raise InputError(f"cannot plan a {type(module).__name__}: give a torch.nn.Module")
    if runner := runner_of(module):
        warn_of_dropped_forward(module)
        return runner.module  # type: ignore[return-value]
    is_wrapper = isinstance(module, _WRAPPERS)
    if is_wrapper or isinstance(module, torch.fx.GraphModule) or not may_be_live:
        check_module(module)
    return module


def read_example(
    module: nn.Module, inputs: Any, keywords: Any = None, record_is_one: bool = False
) -> Example:
    """A tuple or a list holds forward's arguments, and anything else is the only one.

    With `record_is_one`, a named tuple is one argument too.
    """
    if not isinstance(keywords, Mapping | None):
        raise InputError(f"example_kwargs cannot be a {type(keywords).__name__}: give a dict")
    spreads = type(inputs) in (tuple, list) if record_is_one else isinstance(inputs, tuple | list)
    args = tuple(inputs) if spreads else () if inputs is None else (inputs,)
    try:
        inspect.signature(module.forward, follow_wrapped=False).bind(*args, **keywords or {})
    except TypeError as error:
        raise RejectedCallError(
            f"the module rejects these inputs, which do not fit its forward: {error}. Give its"
            " arguments as a tuple in example_inputs, and its keyword arguments as example_kwargs"
        ) from None
    except ValueError:  # a forward that is written in C has no signature
        pass
    return Example(args, dict(keywords or {}))


def given_or_recorded(module: nn.Module, inputs: Any, keywords: Any) -> Example | None:
    is_given = inputs is not None or keywords is not None
    return read_example(module, inputs, keywords) if is_given else _from_graph(module)


def _from_graph(module: nn.Module) -> Example | None:
    """Uninitialized arguments, if `make_fx` or `torch.export` left all their shapes on a graph."""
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
        return Example(tuple(flat), {})
    has_keywords = len(call) == 2 and type(call[0]) is tuple and type(call[1]) is dict
    return Example(*call) if has_keywords else Example(tuple(call), {})
