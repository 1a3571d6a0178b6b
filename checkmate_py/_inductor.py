"""Inductor's private names. Each is imported on its first use, since that takes seconds."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from . import _torch

private: Any = _torch.private


def cache_folder() -> Path:
    return Path(private._inductor.runtime.cache_dir_utils.cache_dir())


def cpp_compilers() -> list[str]:
    names = _torch.attribute(private._inductor.config.cpp, "cxx")
    return [each for each in (names if isinstance(names, list | tuple) else [names]) if each]


def is_deterministic() -> bool:
    """Whether Inductor is told not to choose by timing where that would change a result."""
    return bool(private._inductor.config.deterministic)


def warm_up() -> None:
    """Import what a compiled module will."""
    _ = private._inductor.select_algorithm


def configured(settings: Mapping[str, Any]) -> AbstractContextManager[None]:
    return private._inductor.config.patch(dict(settings))


def compile_to_source(
    inputs: Callable[..., list[torch.Tensor]], function: Callable[..., Any], sizes: Sequence[int]
) -> tuple[str, str]:
    """A module with a function `call`, and the condition on the sizes under which that holds.

    `function` takes the sizes, which stay free, and then what `inputs` makes from them.
    """
    compile_fx, guards = private._inductor.compile_fx, private._guards
    make_fx = private.fx.experimental.proxy_tensor.make_fx
    decompositions = private._inductor.decomposition.select_decomp_table()
    shape_env = _torch.ShapeEnv(duck_shape=False)
    graphs: list[Any] = []
    mode = _torch.FakeTensorMode(shape_env=shape_env)
    symbols = [_torch.new_symbol(shape_env, size, f"n{at}") for at, size in enumerate(sizes)]

    def inner(*args: Any, **kwargs: Any) -> Any:
        graphs.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return graphs[-1]

    with torch.no_grad(), guards.tracing(guards.TracingContext(mode)):
        with mode:
            examples = [*symbols, *inputs(*symbols)]
            traced = make_fx(function, decompositions)(*examples)
        compile_fx.compile_fx(traced, examples, inner_compile=inner)
    (graph,) = graphs
    if graph.constants:
        raise NotImplementedError("the compiled code has constants")
    condition = shape_env.produce_guards_expression(symbols, ignore_static=False)
    return graph.source_code, condition or "True"


def load(source: str) -> Callable[[list[Any]], Any]:
    return operator.attrgetter("call")(private._inductor.codecache.PyCodeCache.load(source))


def holds(condition: str, sizes: Sequence[int]) -> bool:
    names = {f"t{at}": size for at, size in enumerate(sizes)}
    functions = private.fx.experimental.symbolic_shapes.SYMPY_INTERP
    return bool(eval(condition, dict(functions), {"L": names}))
