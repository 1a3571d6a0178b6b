"""Run an optimizer's own step on a few weights at a time, with their state brought to the device.

That gives the plain run's bits only if the optimizer treats each weight alone.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..ir.sizes import layout_of
from ..tracing.cleanup import Cleanup, with_cleanup
from . import tensor
from .homes import Homes, flat_of, may_move, unseen
from .tensor import OnHost, home_of

_BY_WEIGHT = "torch.optim.", "bitsandbytes.optim."
_OURS = "_checkmate_updates"
_PARTS = 4  # of the room: one is fetched, one updated and one stored
_MOST_BYTES = (
    2**28
)  # in one part, since the first fetch and the last store have nothing beside them


class Host(Protocol):
    """What decides where an optimizer's state is."""

    homes: Homes

    def prepare(self) -> None: ...
    def before_update(self) -> int | None:
        """The room that the update has, or None if it is to run as it was written."""

    def moves_state_of(self, weight: Tensor) -> bool: ...
    def update_bytes(self, weight: Tensor) -> int: ...


def _bare_step(optimizer: Optimizer) -> Callable[..., Any]:
    """Its class's, without the hooks that torch runs round that."""
    return inspect.unwrap(type(optimizer).step, stop=lambda each: not hasattr(each, "hooked"))


def treats_each_weight_alone(optimizer: Optimizer) -> bool:
    """As far as we know. Of the wrappers of its step we know only a scheduler's, and our own."""
    is_known = inspect.unwrap(_bare_step(optimizer)).__module__.startswith(_BY_WEIGHT)
    wrapper = vars(optimizer).get("step")
    is_bare = wrapper is None or _OURS in vars(optimizer) or _is_a_schedulers(wrapper)
    return is_known and is_bare and not isinstance(optimizer, torch.optim.LBFGS)


def _is_a_schedulers(wrapper: Any) -> bool:
    return getattr(wrapper, "__code__", None) is not None and (
        wrapper.__code__.co_filename == inspect.getfile(torch.optim.lr_scheduler)
    )


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class Updates:
    """Takes over an optimizer's step and its loading. A new `host` takes its place."""

    def __init__(self, optimizer: Optimizer, host: Host) -> None:
        self._optimizer, self.host, self._bare = optimizer, host, _bare_step(optimizer)
        hooked, load = Optimizer.profile_hook_step(self._step), optimizer.load_state_dict

        @functools.wraps(self._bare)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            _torch.note_a_step(optimizer)
            return hooked(optimizer, *args, **kwargs)

        _torch.say_that_steps_are_noted(step)
        vars(optimizer).update(step=MethodType(step, optimizer), **{_OURS: self})
        vars(optimizer)["load_state_dict"] = functools.wraps(load)(partial(self._load, load))

    @staticmethod
    def of(optimizer: Optimizer) -> "Updates | None":
        return vars(optimizer).get(_OURS)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if (room_bytes := self.host.before_update()) is None:
            self._bare(optimizer)
        else:
            self._in_parts(room_bytes)
        return loss

    @torch.compiler.disable
    def _in_parts(self, room_bytes: int) -> None:
        with_cleanup(partial(self._update, room_bytes))

    def _update(self, room_bytes: int, cleanup: Cleanup) -> None:
        """The optimizer passes over a weight that has no gradient."""
        homes, weights = self.host.homes, weights_of(self._optimizer)
        gradients = {each: each.grad for each in weights if each.grad is not None}
        cleanup.add(self._end, gradients)
        for weight in gradients:
            weight.grad = None
        parts = list(self._parts(list(gradients), min(room_bytes // _PARTS, _MOST_BYTES)))
        for (part, nbytes), (following, next_bytes) in zip(
            parts, [*parts[1:], ([], 0)], strict=False
        ):
            looks_ahead = nbytes + next_bytes <= room_bytes
            homes.settle(
                min(room_bytes - nbytes - (next_bytes if looks_ahead else 0), room_bytes // 2)
            )
            lent = {weight: self._lend(weight, gradients[weight]) for weight in part}
            for weight in following if looks_ahead else ():
                for each in self._waiting(weight, gradients[weight]):
                    home_of(each).prefetch()
            versions = {each: _torch.version(cast(Tensor, each.grad)) for each in part}
            self._bare(self._optimizer)
            for weight in part:
                self._take_back(weight, gradients[weight], versions[weight])
                self.put_away(weight, lent.pop(weight))

    def _end(self, gradients: dict[Tensor, Tensor]) -> None:
        for weight, gradient in gradients.items():
            weight.grad = gradient
            for each in self._waiting(weight, gradient):
                home_of(each).cancel()
        self.host.homes.settle()

    def _parts(self, weights: list[Tensor], most_bytes: int) -> Iterator[tuple[list[Tensor], int]]:
        part, nbytes = list[Tensor](), 0
        for weight in weights:
            own_bytes = self.host.update_bytes(weight)
            if part and nbytes + own_bytes > most_bytes:
                yield part, nbytes
                part, nbytes = [], 0
            part.append(weight)
            nbytes += own_bytes
        if part:
            yield part, nbytes

    def _waiting(self, weight: Tensor, gradient: Tensor) -> list[Tensor]:
        state = self._optimizer.state.get(weight, {})
        return [each for each in (gradient, *state.values()) if isinstance(each, OnHost)]

    def _lend(self, weight: Tensor, gradient: Tensor) -> dict[str, Tensor]:
        """Gives the tensors of its state that it has replaced."""
        weight.grad = tensor.brought(gradient) if isinstance(gradient, OnHost) else gradient
        return self.bring(weight)

    def bring(self, weight: Tensor) -> dict[str, Tensor]:
        state = self._optimizer.state.get(weight, {})
        waiting: dict[str, Tensor] = {
            name: each for name, each in state.items() if isinstance(each, OnHost)
        }
        for name, each in waiting.items():
            state[name] = tensor.brought(each)
        return waiting

    def _take_back(self, weight: Tensor, gradient: Tensor, version: int) -> None:
        """A fused kernel says that it writes the gradient, but does so only to unscale it."""
        used, weight.grad = weight.grad, None
        if isinstance(gradient, OnHost) and used is not None:
            groups = self._optimizer.param_groups
            is_edited = _torch.version(used) != version and not all(e.get("fused") for e in groups)
            if is_edited or getattr(self._optimizer, "grad_scale", None) is not None:
                with torch.no_grad():
                    _store(gradient, used)

    def put_away(self, weight: Tensor, earlier: dict[str, Tensor]) -> None:
        """Start to store its state if that is to move, in the homes that it had `earlier`."""
        state = self._optimizer.state.get(weight, {}) if self.host.moves_state_of(weight) else {}
        for name, each in list(state.items()):
            if _may_wait(each) and each.device == weight.device:
                if name in earlier and layout_of(each) == home_of(earlier[name]).layout:
                    _store(earlier[name], each)
                    state[name] = earlier[name]
                else:
                    state[name] = tensor.at(self.host.homes.keep(each))

    def _load(self, load: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Torch would move all of the state to the device."""
        self.host.prepare()
        saved = (each for group in state_dict["param_groups"] for each in group["params"])
        weights = dict(zip(saved, weights_of(self._optimizer), strict=False))
        casts = type(self._optimizer).load_state_dict is Optimizer.load_state_dict

        def placed(weight: Tensor | None, value: Any) -> Any:
            if weight is None or not self.host.moves_state_of(weight):
                return value
            if isinstance(value, dict):
                return {name: placed(weight, each) for name, each in value.items()}
            if not _may_wait(value):
                return value
            made = tensor.at(self.host.homes.keep(value.to(weight.dtype) if casts else value))
            self.host.homes.settle()
            return made

        state = {key: placed(weights.get(key), each) for key, each in state_dict["state"].items()}
        return load({**state_dict, "state": state}, *args, **kwargs)


def _may_wait(value: Any) -> bool:
    """The driver moves bitsandbytes' paged state by itself."""
    return type(value) is Tensor and may_move(value) and not getattr(value, "is_paged", False)


def _store(waiting: Tensor, values: Tensor) -> None:
    if layout_of(values) != home_of(waiting).layout:
        waiting.copy_(values)
        return
    with unseen():
        home_of(waiting).store(flat_of(values))
