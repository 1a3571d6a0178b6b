"""`checkpoint_sequential`: regions over a list of layers."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..ir import leaves
from .edits import EditWatcher
from .rerun import checkpoint
from .saving import enclosing_saver


@torch.compiler.disable
def checkpoint_sequential(
    functions: nn.Sequential | nn.ModuleList | Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Run `functions` in order on `input`, keeping for backward only each segment's input.

    The segments are those of `torch.utils.checkpoint.checkpoint_sequential`: each has
    `len(functions) // segments` functions, and the last, which runs once, takes the rest.
    Buffers change once, and a segment may edit its input in place. Without `preserve_rng_state`
    a rerun draws new random numbers, so switch it off only if the functions draw none. It is always
    non-reentrant, and refuses `use_reentrant=True`.
    """
    if use_reentrant:
        raise InputError(
            "use_reentrant=True is not supported: leave it out, since this checkpoint_sequential"
            " is always non-reentrant"
        )
    layers = _layers(functions)
    if isinstance(segments, bool) or not isinstance(segments, Integral):
        raise InputError(f"segments must be an integer, not {segments!r}")
    if not 1 <= segments <= len(layers):
        raise InputError(
            f"segments must be between 1 and the number of functions, {len(layers)}, not {segments}"
        )
    if any(isinstance(leaf, torch.fx.Proxy) for leaf in leaves(input)):
        return _run(layers, input)
    size = len(layers) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        segment = layers[start : start + size]
        owners = (getattr(layer, "__self__", layer) for layer in segment)
        modules = tuple(owner for owner in owners if isinstance(owner, nn.Module))
        run = partial(_run, segment)
        input = checkpoint(run, (input,), modules, preserve_rng_state=preserve_rng_state)
    # The last segment may edit what an earlier one has kept.
    with EditWatcher() if last and enclosing_saver() else contextlib.nullcontext():
        for layer in layers[last:]:
            input = layer(input)
    return input


def _layers(functions: Any) -> list[Callable[[Any], Any]]:
    if not isinstance(functions, Iterable):
        raise InputError(
            "functions must be a Sequential, a ModuleList or a list of callables,"
            f" not a {type(functions).__name__}"
        )
    layers = list(functions)  # unlike `children()`, this repeats a layer that is used twice
    for index, layer in enumerate(layers):
        if not callable(layer):
            raise InputError(f"functions[{index}] is a {type(layer).__name__}, not a callable")
    return layers


def _run(layers: Sequence[Callable[[Any], Any]], value: Any, *_modules: nn.Module) -> Any:
    for layer in layers:
        value = layer(value)
    return value
