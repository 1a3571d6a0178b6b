"""Inductor's private names, and those of `torch.compile` as it runs. Each is imported on its first
use, since that takes seconds."""

import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CellType, FrameType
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


ALLOCATORS = {"empty_strided_cpu": "cpu", "empty_strided_cuda": "cuda"}
"""What a generated module calls for its buffers, past the dispatcher, and the device of each."""

_GENERATED = "torch._inductor.runtime.compile_tasks."  # how the name of such a module begins
_BACKEND = "_torchdynamo_orig_backend"
_ATOMIC = re.compile(r"\batomic_\w+[(<]")
_OWN_MEMORY = "triton.cudagraphs", "cpp_wrapper"


def is_loaded() -> bool:
    """Whether this process may have a compiled graph."""
    return "torch._inductor.output_code" in sys.modules


def stance_place() -> tuple[Any, str]:
    """The function that each call of compiled code hands Dynamo's callback to, and whose result it
    runs under. None has it run uncompiled."""
    return _torch.find("_dynamo.eval_frame"), "_callback_from_stance"


def compiling_place() -> tuple[Any, str]:
    """The context manager that stands round each compilation, of a forward or a backward."""
    return private._dynamo.callback.CompilationCallbackHandler, "install_callbacks"


def graph_call_place() -> tuple[Any, str]:
    return private._inductor.output_code.CompiledFxGraph, "__call__"


def tuning_place() -> tuple[Any, str]:
    """The method that times one configuration of a Triton kernel."""
    return private._inductor.runtime.triton_heuristics.CachingAutotuner, "bench"


def compiled_call(frame: FrameType | None) -> tuple[Any, tuple[Any, ...]] | None:
    """The function and the arguments of the call that has asked for the stance, from `frame` or
    just above it. None if `torch.compiler.disable` or a `with` has asked."""
    while frame is not None and not frame.f_globals["__name__"].startswith("torch."):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "compile_wrapper":
        return None
    names = frame.f_locals
    return names["fn"], (*names["args"], *names["kwargs"].values())


def allocates_in_python(callback: Any) -> bool:
    """Whether Dynamo's callback compiles with Inductor, to modules that call the `ALLOCATORS`."""
    while hasattr(callback, _BACKEND):
        callback = getattr(callback, _BACKEND)
    if not isinstance(callback, private._TorchCompileInductorWrapper):
        return False
    config = _torch.find("_inductor.config")
    return not any(
        callback.config.get(name, operator.attrgetter(name)(config)) for name in _OWN_MEMORY
    )


def skipping(callback: Any, skips: Callable[[str], bool]) -> Callable[..., Any]:
    """Dynamo's callback, with the same cache, that runs the frames of some files uncompiled."""

    def convert(frame: Any, *args: Any, **kwargs: Any) -> Any:
        if skips(frame.f_code.co_filename):
            return private._dynamo.types.ConvertFrameReturn()
        return callback(frame, *args, **kwargs)

    setattr(convert, _BACKEND, callback)
    return convert


def excuse_fullgraph() -> None:
    """Later releases raise if a call with `fullgraph=True` has run no compiled frame."""
    count = private._C._dynamo.eval_frame.set_fullgraph_compiled_frame_count
    if not _torch.is_missing(count) and count(-1) >= 0:
        count(1)


def generated_names(graph: Any) -> dict[str, Any] | None:
    """The globals of a graph's generated module, which wrappers may hold in their closures."""
    found = [_torch.attribute(graph, "current_callable")]
    for function in found:
        if getattr(function, "__globals__", {}).get("__name__", "").startswith(_GENERATED):
            return function.__globals__
        cells = getattr(function, "__closure__", None) or ()
        held = [each.cell_contents for each in cells if each != CellType()]
        found += [each for each in held if callable(each) and each not in found]
    return None


def graph_key(graph: Any) -> str:
    """A hash of its code."""
    return _torch.attribute(graph, "cache_key")


def written_inputs(graph: Any) -> list[int]:
    return list(_torch.attribute(graph, "mutated_input_idxs"))


def donated_inputs(graph: Any) -> list[int]:
    """The saved tensors that a backward, which is about to run, may use for its own buffers."""
    node = _torch.running_node()
    if not (_torch.attribute(graph, "fx_kwargs").get("is_backward") and is_compiled_node(node)):
        return []
    metadata = _torch.attribute(_torch.function_of(node), "metadata")
    return list(_torch.attribute(metadata, "bw_donated_idxs") or ())


def runs_on_gpu(graph: Any) -> bool:
    return "cuda" in _torch.attribute(graph, "device_types")


def has_atomics(graph: Any) -> bool:
    return _ATOMIC.search(_torch.attribute(graph, "source_code")) is not None


def is_compiled_node(node: Any) -> bool:
    """Whether it is the backward of compiled code."""
    return hasattr(getattr(node, "_forward_cls", None), "_lazy_backward_info")
