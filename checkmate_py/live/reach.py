"""Judge a call of compiled code before it runs, by the modules and the code that it can reach."""

import inspect
from functools import lru_cache, partial
from itertools import accumulate
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _torch

_DEEPEST = 6
_FEW_LAYERS = 2  # a head and its norm
_FEW_MATRICES = 8  # given bare, as the weights of one layer
_SMALL_SHARE = 1 / 4  # of a model's layers


class Reach(NamedTuple):
    """`matrices` counts the weights that no module brings, and `names` are those in its code."""

    modules: list[nn.Module]
    matrices: int
    names: set[str]
    tensors: list[Tensor]


def reached_by(function: Any, args: tuple[Any, ...]) -> Reach:
    """Through its arguments, its closure, and the globals and attributes that its code names."""
    names = {"__call__"}
    seen: dict[int, Any] = {}
    level = [function, *args]
    for _ in range(_DEEPEST):
        level = [each for each in level if id(each) not in seen]
        seen |= {id(each): each for each in level}
        for each in level:
            if isinstance(each, FunctionType | MethodType) and hasattr(each, "__code__"):
                names |= _names_in(each.__code__)
        level = [part for each in level for part in _parts(each, names)]
    roots = (each for each in seen.values() if isinstance(each, nn.Module))
    modules = list({id(each): each for root in roots for each in root.modules()}.values())
    matrices = sum(isinstance(each, nn.Parameter) and each.dim() > 1 for each in seen.values())
    return Reach(modules, matrices, names, [e for e in seen.values() if isinstance(e, Tensor)])


def is_large(reach: Reach, model: nn.Module | None) -> bool:
    """Whether it is so much of the step that a budget may have no room for it as a whole."""
    layers = sum(map(_has_weights, reach.modules))
    if reach.matrices > _FEW_MATRICES:
        return True
    if layers <= _FEW_LAYERS:
        return False
    counts = accumulate(map(_has_weights, () if model is None else model.modules()))
    return not any(layers <= _SMALL_SHARE * count for count in counts)


def saves_memory(reach: Reach) -> bool:
    """Whether it has checkpoints that are switched on, or attention that must be compiled."""
    kinds: list[Any] = list(map(type, reach.modules))
    for holder, names in [
        (None, reach.names),
        *zip(reach.modules, map(_names_of, kinds), strict=True),
    ]:
        mentions = [getattr(holder, name, None) for name in names if "checkpoint" in name]
        if "flex_attention" in names or (mentions and all(each is not False for each in mentions)):
            return True
    return False


def _has_weights(module: nn.Module) -> int:
    return 1 if vars(module)[_torch.MODULE_REGISTRIES[0]] else 0


@lru_cache(maxsize=1024)
def _names_of(kind: Any) -> set[str]:
    methods = (inspect.unwrap(getattr(kind, name)) for name in ("forward", "__call__"))
    codes = (each.__code__ for each in methods if isinstance(each, FunctionType))
    return set().union(*map(_names_in, codes))


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return set(code.co_names).union(*map(_names_in, inner))


def _parts(value: Any, names: set[str]) -> list[Any]:
    if isinstance(value, Tensor | nn.Module | ModuleType | type):
        return []
    if isinstance(value, tuple | list | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        held = [each.cell_contents for each in value.__closure__ or () if each != CellType()]
        scope = value.__globals__
        if not scope.get("__name__", "").startswith("torch."):
            held += [scope[name] for name in _names_in(value.__code__) & scope.keys()]
        return [*held, *(value.__defaults__ or ())]
    attributes = getattr(value, "__dict__", {})
    found = [attributes[name] for name in names & attributes.keys()]
    methods = (vars(type(value))[name] for name in names & vars(type(value)).keys())
    for method in (each for each in methods if isinstance(each, FunctionType)):
        found += [method, *(attributes[n] for n in _names_in(method.__code__) & attributes.keys())]
    return found
