"""The lists of what a captured graph can stand in for. The audit reports all else."""

import abc
import argparse
import builtins
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import logging
import math
import operator
import os
import sys
import time
import types
import typing
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.attention

from .. import _torch
from .probes import PLAIN

# The code of these may run. It is not audited, but what it names is guarded.
_LIBRARIES = {
    "accelerate", "bitsandbytes", "checkmate_py", "diffusers", "peft", "torch", "torchvision",
    "transformers",
}  # fmt: skip
# Of these, only the listed parts may. Others move weights about, or keep state on tensors.
_IN_PART = {
    library: tuple(f"{library}.{part}" for part in parts.split())
    for library, parts in {
        "accelerate": "utils.operations.ConvertOutputsToFp32. utils.operations.convert_to_fp32"
        " utils.operations.convert_outputs_to_fp32 utils.operations.honor_type"
        " utils.operations.is_namedtuple utils.operations.is_torch_tensor"
        " utils.operations.recursively_apply",
        "bitsandbytes": "autograd._functions.MatMul4Bit. autograd._functions.matmul_4bit"
        " functional.QuantState.__getattr__"
        " functional.dequantize_4bit functional.dequantize_blockwise nn.modules.Linear4bit.forward"
        " nn.modules.Linear4bit.set_compute_type"
        " nn.modules.fix_4bit_weight_quant_state_from_module",
        "diffusers": "configuration_utils models. utils.deprecation_utils utils.import_utils"
        " utils.logging utils.outputs utils.peft_utils utils.torch_utils",
    }.items()
}
# The libraries call these for themselves. The user's code may not name them, as it may not name
# anything else that is missing from the lists below.
_HELPERS = {
    "_collections_abc", "_weakrefset", "abc", "collections", "contextlib", "copy", "copyreg",
    "dataclasses", "enum", "functools", "genericpath", "huggingface_hub", "importlib", "inspect",
    "kernels", "linecache", "logging", "mpmath", "multiprocessing", "numbers", "numpy", "os",
    "packaging", "posixpath", "re", "sympy", "threading", "traceback", "types", "typing",
    "typing_extensions", "unittest", "warnings",
    "weakref", "_frozen_importlib", "_frozen_importlib_external",
}  # fmt: skip

# What these hold decides no result: they trace, dispatch, profile or log. Most of their code runs
# only because a capture is under way.
_MACHINERY = tuple(
    f"{library}.{part}"
    for library, parts in {
        "torch": "_compile _dispatch _dynamo _functorch _guards _inductor _library _logging _ops"
        " _subclasses autograd.profiler fx.experimental overrides profiler utils._config_module"
        " utils._python_dispatch utils._pytree utils._stats utils._sympy",
        "diffusers": "utils.logging",
        "transformers": "utils.logging",
    }.items()
    for part in parts.split()
)

# The parts of the libraries that only compute. The user's code may name whatever they define.
_COMPUTING = tuple(
    f"{library}.{part}"
    for library, parts in {
        "checkmate_py": "regions runtime tracing.marks",
        "diffusers": "configuration_utils models. utils.outputs",
        "peft": "config mixed_model peft_model tuners utils.other utils.peft_types",
        "torch": "_dynamo.external_utils _tensor amp autograd.function autograd.grad_mode cpu.amp"
        " cuda.amp distributions export functional fx nn.attention nn.functional nn.grad nn.init"
        " nn.modules nn.utils signal utils._pytree utils.checkpoint",
        "torchvision": "models ops transforms",
        "transformers": "activations backbone_utils cache_utils configuration_utils generation"
        " integrations loss masking_utils modeling_ models pytorch_utils utils.generic"
        " utils.output_capturing",
    }.items()
    for part in parts.split()
)

_NAMES: dict[Any, str] = {
    builtins: "abs all any bool callable complex dict divmod enumerate filter float format"
    " frozenset int isinstance issubclass iter len list map max min next pow range reversed round"
    " set slice sorted str sum super tuple zip",
    collections: "OrderedDict defaultdict deque",
    collections.abc: "Callable Iterable Mapping Sequence",
    contextlib: "ExitStack nullcontext",
    dataclasses: "replace",
    functools: "partial reduce",
    itertools: "accumulate chain combinations islice pairwise product repeat zip_longest",
    math: " ".join(name for name in vars(math) if not name.startswith("_")),
    np: "prod",
    operator: "add and_ eq floordiv ge getitem gt iadd imul invert isub itemgetter itruediv le lt"
    " matmul mod mul ne neg not_ or_ pow setitem sub truediv xor",
    types: "SimpleNamespace",
    typing: "cast",
    torch: "Size Tensor _assert _check device dtype finfo get_autocast_dtype get_default_dtype"
    " iinfo is_autocast_enabled is_grad_enabled is_tensor sym_float sym_int sym_max sym_min",
    torch.compiler: "is_compiling",
    torch.cuda: "is_available",
    torch.jit: "annotate is_scripting is_tracing",
}
_NAMED = {
    id(vars(module)[name]): vars(module)[name]
    for module, names in _NAMES.items()
    for name in names.split()
}

ATOMS = (
    *PLAIN, type(None), type(...), type(NotImplemented), range, slice, torch.Size, torch.layout,
    torch.memory_format, torch.finfo, torch.iinfo, torch.nn.attention.SDPBackend,
    types.UnionType, *_torch.TREE_SPECS,
)  # fmt: skip
CONTAINERS = (tuple, list, set, frozenset, dict, collections.OrderedDict, collections.deque)
# The standard library's classes whose objects keep all their state where the watcher looks.
BASES = (
    *PLAIN, *CONTAINERS, object, types.SimpleNamespace, abc.ABC, typing.Generic,
    *argparse.Namespace.__mro__,
    collections.Counter, collections.UserDict, collections.UserList, enum.Enum, enum.IntEnum,
    enum.StrEnum, enum.ReprEnum,
    *(each for each in vars(collections.abc).values() if isinstance(each, abc.ABCMeta)),
)  # fmt: skip
METACLASSES = (type, abc.ABCMeta, enum.EnumType)

_SPECIAL_ATTRIBUTES = {"__call__", "__getattr__", "__getitem__", "__init__", "__name__"}
# Of all that a tensor or a generator offers, a fake answers these differently or no guard looks.
_UNGUARDED_ATTRIBUTES = {
    "fake_device", "fake_mode", "get_offset", "get_state", "grad_fn", "initial_seed",
    "is_inference", "is_leaf", "is_meta", "is_pinned", "is_set_to", "is_shared", "output_nr",
    "retains_grad", "share_memory_", "storage", "storage_offset", "untyped_storage",
    *(name for name in dir(torch.Tensor) if name.startswith("_")),
}  # fmt: skip
# These lead to objects that the audit has not seen.
WAYS_OUT = {
    "__builtins__", "__closure__", "__code__", "__defaults__", "__globals__", "__kwdefaults__",
    "__next__", "__setattr__", "__subclasses__",
}  # fmt: skip
_INQUIRIES = {
    getattr, hasattr, hash, id, repr, type, vars, ord, chr, object, bytes, inspect.signature,
    copy.copy, copy.deepcopy, os.getenv, warnings.warn, time.time, time.perf_counter,
    time.monotonic, logging.debug, logging.info, logging.warning, logging.getLogger,
    print,  # a careful capture mutes it
}  # fmt: skip
_NUMERICAL = ("numpy", "scipy", "torch", "math", "cmath", "fractions", "statistics", "typing")
_ACTING = (
    "random", "npyio", "distributed", "serialization", "tensorboard", "profiler", "utils.data",
    "multiprocessing", "optim", "hub",
)  # fmt: skip


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object) -> bool:
    return package_of(module_name) in _LIBRARIES


def is_guarded_library(module_name: object) -> bool:
    """Whether this is a part of a library whose names are guarded."""
    is_ours = package_of(module_name) == "checkmate_py"
    return is_library(module_name) and not (is_ours or str(module_name).startswith(_MACHINERY))


def is_followed(module_name: object) -> bool:
    """Whether we look at what this module's code names, and at what its objects hold."""
    return is_users(module_name) or is_guarded_library(module_name)


def is_users(module_name: object) -> bool:
    """Whether code from this module is looked into, as that of an unknown package is too."""
    package = package_of(module_name)
    return not any(package in each for each in (_LIBRARIES, _HELPERS, sys.stdlib_module_names))


def may_run(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """Whether `code`, with these globals, is trusted without a look at what it reads."""
    package = package_of(home := scope.get("__name__"))
    if package in _IN_PART and f"{home}.{code.co_qualname}".startswith(_IN_PART[package]):
        return True
    return (
        (package in _LIBRARIES and package not in _IN_PART)
        or package in _HELPERS
        or package.startswith("namedtuple_")
        or code.co_qualname.startswith("__create_fn__.")  # a dataclass's generated methods
        or code.co_filename.startswith(_torch.FX_CODE_FILES)
    )


def is_packed_weight(value: Any) -> bool:
    """Whether it is one of bitsandbytes' 4-bit weights. Operators take that as a plain tensor, and
    its layer gives them its `quant_state` besides."""
    return _full_name(type(value)) == "bitsandbytes.nn.modules.Params4bit"


def is_quant_state(value: Any) -> bool:
    return _full_name(type(value)) == "bitsandbytes.functional.QuantState"


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def only_computes(module_name: object) -> bool:
    return str(module_name).startswith(_COMPUTING)


def is_pure(value: Any) -> bool:
    """Whether this is a function or a class that depends on its arguments and on guarded settings
    alone."""
    return id(value) in _NAMED or type(value) is np.ufunc or _torch.is_operator(value)


def has_no_effect(value: Any) -> bool:
    """Whether this unlisted thing can do no more than compute, or tell of some state."""
    if isinstance(value, logging.Logger):  # a line that is logged twice changes no result
        return True
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        value = getattr(value, "__wrapped__", value)
        if value in _INQUIRIES or (isinstance(value, type) and issubclass(value, Exception)):
            return True
        home = str(value.__module__)
    else:
        home = value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
        if isinstance(value, (np.ndarray, collections.abc.Iterator)):
            return False
    return package_of(home) in _NUMERICAL and not any(each in home for each in _ACTING)


def is_guarded_attribute(name: str, is_of_self: bool) -> bool:
    """Bytecode does not say whose attribute is read, so any holder but `self` may be a tensor."""
    if name.startswith("__") and name.endswith("__"):
        return name in _SPECIAL_ATTRIBUTES or (is_of_self and name == "__class__")
    return is_of_self or name not in _UNGUARDED_ATTRIBUTES
