"""Inductor's private names. Each function imports its own, since that takes seconds."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import _torch


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def cpp_compilers() -> list[str]:
    from torch._inductor import config

    names = config.cpp.cxx
    return [each for each in (names if isinstance(names, list | tuple) else [names]) if each]


def warm_up() -> None:
    """Import what a compiled module will."""
    import torch._inductor.select_algorithm  # noqa: F401


@contextlib.contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    from torch._inductor import config

    with config.patch(dict(settings)):
        yield


def compile_to_source(
    inputs: Callable[..., list[torch.Tensor]], function: Callable[..., Any], sizes: Sequence[int]
) -> tuple[str, str]:
    """A module with a function `call`, and the condition on the sizes under which that holds.

    `function` takes the sizes, which stay free, and then what `inputs` makes from them.
    """
    from torch._inductor import compile_fx
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    shape_env = _torch.ShapeEnv(duck_shape=False)
    graphs: list[Any] = []
    mode = torch._subclasses.FakeTensorMode(shape_env=shape_env)
    symbols = [_torch.new_symbol(shape_env, size, f"n{at}") for at, size in enumerate(sizes)]

    def inner(*args: Any, **kwargs: Any) -> Any:
        graphs.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return graphs[-1]

    with torch.no_grad(), torch._guards.tracing(torch._guards.TracingContext(mode)):
        with mode:
            examples = [*symbols, *inputs(*symbols)]
            traced = make_fx(function, select_decomp_table())(*examples)
        compile_fx.compile_fx(traced, examples, inner_compile=inner)
    (graph,) = graphs
    if graph.constants:
        raise NotImplementedError("the compiled code has constants")
    condition = shape_env.produce_guards_expression(symbols, ignore_static=False)
    return graph.source_code, condition or "True"


def load(source: str) -> Callable[[list[Any]], Any]:
    from torch._inductor.codecache import PyCodeCache

    return operator.attrgetter("call")(PyCodeCache.load(source))


def holds(condition: str, sizes: Sequence[int]) -> bool:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    names = {f"t{at}": size for at, size in enumerate(sizes)}
    return bool(eval(condition, dict(SYMPY_INTERP), {"L": names}))
