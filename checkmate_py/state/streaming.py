"""Bring a layer's frozen weights to the device only for its forward and for its backward.

Each such weight has a *twin* on the device, which takes its place in the module meanwhile. The
twin's storage is freed and filled again, as FSDP does it, so a live step treats the two alike.
"""

import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .. import _torch
from ..capture.formulas import nodes_behind
from ..capture.sandbox import capturing
from ..errors import UnsupportedError
from ..ir.sizes import layout_of
from ..offload.copies import bytes_of
from ..stored import pickles
from ..tracing import writes
from ..tracing.cleanup import Cleanup, with_cleanup
from ..tracing.patching import Patches
from ..tracing.writes import Original
from . import tensor
from .homes import Home, Homes, may_move, unseen
from .tensor import OnHost

_PARAMETERS = _torch.MODULE_REGISTRIES[0]
_KINDS = "Parameter", "Params4bit"
_LARGEST_SHARE = 1 / 3  # of all that is frozen, for one layer
_MOST_SPANS = 2048  # calls of layers whose backward may yet come


class Found(NamedTuple):
    """A layer, and each frozen weight that only it holds, by its registry and its name there."""

    module: nn.Module
    places: list[tuple[dict[str, Any], str]]

    @property
    def nbytes(self) -> int:
        return sum(registry[name].nbytes for registry, name in self.places)


def layers_of(root: nn.Module) -> list[Found]:
    """The outermost members of a stack that are small beside the whole."""
    counts = Counter(id(each) for _, each in root.named_parameters(remove_duplicate=False))

    def frozen(module: nn.Module) -> Found:
        registries = (vars(each)[_PARAMETERS] for each in module.modules())
        named = ((own, name, each) for own in registries for name, each in own.items())
        places = [(own, name) for own, name, e in named if _may_stream(e) and counts[id(e)] == 1]
        return Found(module, places)

    def within(parent: nn.Module, most_bytes: float) -> Iterator[Found]:
        for child in parent.children():
            is_member = isinstance(parent, nn.ModuleList | nn.Sequential)
            is_called = type(child).forward is not nn.Module.forward
            if is_member and is_called and 0 < (found := frozen(child)).nbytes <= most_bytes:
                yield found
            else:
                yield from within(child, most_bytes)

    return list(within(root, _LARGEST_SHARE * frozen(root).nbytes))


def _may_stream(weight: Any) -> bool:
    return type(weight).__name__ in _KINDS and may_move(weight) and not weight.requires_grad


class _Weight:
    """One frozen weight. It counts the writes of its home and its twin, so that each gets the
    other's.

    Attributes:
        has_escaped: A layer has returned a view of the twin, which therefore is never freed.
        aliases: Tells of an edit through the twin's `.data`, which moves no version.
    """

    def __init__(self, registry: dict[str, Any], name: str, homes: Homes) -> None:
        self.registry, self.name = registry, name
        self.original: nn.Parameter = registry[name]
        source: Tensor = self.original
        like = source
        if type(source) is not nn.Parameter and source.device != homes.pool.device:
            like = source.to(homes.pool.device)  # that moves its scales, or quantizes it
            source = source if (like.shape, like.dtype) == (source.shape, source.dtype) else like
        self._home: Home = homes.keep(source, may_take=True)
        homes.settle()
        self.nbytes, self.has_escaped = self._home.nbytes, False
        shape, stride, _, dtype, device = self._layout = self._home.layout
        with unseen(), torch.inference_mode(False):
            empty = torch.empty_strided(shape, stride, dtype=dtype, device=device)
            self.twin, self.storage = _torch.as_subclass(type(like), empty), empty.untyped_storage()
        self.aliases = Original(self.twin)
        vars(self.original).update(vars(like))
        vars(self.twin).update(vars(self.original))
        tensor.send(self.original, self._home)
        self._seen = self._home.writes, _torch.version(self.twin)
        self._is_filled, self._arrive = False, cast(Callable[[], Tensor] | None, None)
        self.free()

    def _waits(self) -> bool:
        """The user may have given it other data, or put another weight in its place."""
        waiting, present = self.original, self.registry.get(self.name)
        if not isinstance(waiting, OnHost) or not (present is waiting or present is self.twin):
            return False
        if (home := tensor.home_of(waiting)) is not self._home:
            self._home, self._seen = home, (-1, self._seen[1])
        return home.layout == self._layout and layout_of(waiting) == self._layout

    def prefetch(self) -> None:
        if not self._waits():
            return
        if self._home.writes != self._seen[0]:
            self._is_filled, self._arrive = False, None
            torch.autograd.graph.increment_version(self.twin)
            self._seen = self._home.writes, _torch.version(self.twin)
        if not self._is_filled and self._arrive is None:
            _torch.set_readable(self.storage, True)
            if self.storage.nbytes() != self.nbytes:
                self.storage.resize_(self.nbytes)
            with unseen():
                self._arrive = self._home.fetch_into(bytes_of(self.storage))

    def swap_in(self) -> None:
        if (arrive := self._arrive) is not None:
            self._arrive = None
            arrive()
            self._is_filled = True
        if self._is_filled and self._waits() and self.registry[self.name] is self.original:
            if self.original.requires_grad:
                raise UnsupportedError(
                    f"the weight {self.name!r} waits on the host as a frozen one, and cannot be"
                    " trained: unfreeze it before solve"
                )
            self.registry[self.name] = self.twin

    def is_under(self, other: Any) -> bool:
        is_plain = isinstance(other, Tensor) and _torch.is_ordinary(other)
        return is_plain and _torch.storage_id(other) == _torch.key_of(self.storage)

    def swap_out(self) -> None:
        """An edit of the twin goes to the host. Forward may have wrapped its storage anew, or have
        given it other data, which then stay on the device."""
        present: Any = self.registry.get(self.name)
        if present is not self.original and self.is_under(present):
            with _torch.function_modes_off():
                is_same = layout_of(present) == self._layout
            self.has_escaped |= not is_same
            self.registry[self.name] = self.original if is_same else present
        is_edited = _torch.version(self.twin) != self._seen[1] or self.aliases.has_moved_alias()
        self.aliases = Original(self.twin)
        if is_edited and self._is_filled:
            with unseen():
                self._home.store(bytes_of(self.storage))
            self._home.finish()
            self._seen = self._home.writes, _torch.version(self.twin)

    def free(self) -> None:
        """A copy that is dropped has compute wait for its end."""
        if not self.has_escaped:
            self._is_filled, self._arrive = False, None
            if self.storage.nbytes():
                self.storage.resize_(0)
                _torch.set_readable(self.storage, False)


class Hook:
    """A copy of a module has none of our twins, so there its hooks do nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __deepcopy__(self, memo: object) -> Any:
        return self if self.function is _saved else pickles.SpentHook()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("spent hook", None)


def _saved(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    for name, each in state_dict.items():
        if isinstance(each, OnHost) and not isinstance(each, nn.Parameter):
            state_dict[name] = tensor.on_the_cpu(each)


class Unit:
    """One layer whose frozen weights wait on the host. If it `stays`, their twins are not freed."""

    def __init__(self, found: Found, stream: "Stream", homes: Homes) -> None:
        self.module, self.stream, self.stays = found.module, stream, False
        self.weights = [_Weight(registry, name, homes) for registry, name in found.places]
        self.nbytes = sum(each.nbytes for each in self.weights)
        self.first_nodes: list[int] = []  # of its calls that are running
        self.module.register_forward_pre_hook(Hook(self._before), prepend=True)
        self.module.register_forward_hook(Hook(self._after), always_call=True)
        self.module.register_state_dict_pre_hook(Hook(self._before_saving))
        self.module.register_state_dict_post_hook(Hook(_saved))

    def prefetch(self) -> None:
        for each in self.weights:
            each.prefetch()

    def arrive(self) -> None:
        self.prefetch()
        for each in self.weights:
            each.swap_in()

    def leave(self) -> None:
        for each in self.weights:
            each.swap_out()
            if not self.stays:
                each.free()

    def _before(self, module: nn.Module, args: Any) -> None:
        self.first_nodes.append(_torch.next_node_number())
        self.stream.turn_to(self, is_forward=True)

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if not self.first_nodes:  # an earlier hook has raised
            return
        first = self.first_nodes.pop()
        self.stream.note_nodes(range(first, _torch.next_node_number()), self)
        results = _tensors_of(result)
        returned = {_torch.storage_id(each) for each in results if _torch.is_ordinary(each)}
        for weight in self.weights:
            weight.has_escaped |= _torch.key_of(weight.storage) in returned
        for each in results:
            if each.grad_fn is not None and _torch.node_number(each.grad_fn) >= first:
                each.register_hook(self._before_backward)
        if _torch.backward_number() < 0:  # a rerun's weights are about to be read again
            self.stream.clear(keeping=self.stream.following(self, is_forward=True))

    def _before_backward(self, gradient: Tensor) -> None:
        self.stream.turn_to(self, is_forward=False)

    def _before_saving(self, *_: Any) -> None:
        """After Ctrl-C in its forward, the twins are still in the module."""
        for each in self.weights:
            each.swap_out()


def _tensors_of(result: Any) -> list[Tensor]:
    found = _torch.tree_leaves(result)
    fields = [list(getattr(e, "__dict__", {}).values()) for e in found if not torch.is_tensor(e)]
    return [each for each in (*found, *_torch.tree_leaves(fields)) if isinstance(each, Tensor)]


def _run_backward(engine: Callable[..., Any], roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    def run(cleanup: Cleanup) -> Any:
        for stream in _ROUND_BACKWARD.owners():
            stream.around_backward(roots, cleanup)
        return engine(roots, *args, **kwargs)

    if capturing() or _torch.backward_number() >= 0:  # that may run a capture's nodes
        return engine(roots, *args, **kwargs)
    return with_cleanup(run)


_ROUND_BACKWARD = Patches((torch.autograd, _torch.ENGINE_CALL, _run_backward))


class Stream:
    """The units of one model, in the order in which forward is expected to call them.

    Autograd runs newer nodes first, so when backward comes to one unit it is done with the last.
    """

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self._present: set[Unit] = set()
        self._in_backward: Unit | None = None
        self._for_later: set[Unit] = set()  # a backward with create_graph has saved their weights
        self._spans: deque[tuple[range, Unit]] = deque(maxlen=_MOST_SPANS)
        self._by_storage: dict[int, _Weight] = {}

    @classmethod
    def of(cls, root: nn.Module) -> "Stream":
        """That which an earlier `solve` has left on the module, or a new one."""
        hooks = (h for e in root.modules() for h in vars(e)[_torch.FORWARD_PRE_HOOKS].values())
        ours: Any = next((each for each in hooks if type(each) is Hook), None)
        return cls() if ours is None else ours.function.__self__.stream

    def add(self, found: Found, homes: Homes) -> None:
        self.units.append(unit := Unit(found, self, homes))
        self._by_storage.update((_torch.key_of(each.storage), each) for each in unit.weights)

    def note_nodes(self, numbers: range, unit: Unit) -> None:
        if numbers:
            self._spans.append((numbers, unit))
            _ROUND_BACKWARD.hold(self)

    def around_backward(self, roots: Sequence[Any], cleanup: Cleanup) -> None:
        """A backward may come into a layer at any node, and not only at those of its results."""
        cleanup.add(self._end_backward)
        spans = sorted(self._spans, key=lambda each: each[0].start)
        starts = [numbers.start for numbers, _ in spans]

        def unit_of(node: Any) -> Unit | None:
            place = bisect.bisect_right(starts, number := _torch.node_number(node))
            return spans[place - 1][1] if place and number in spans[place - 1][0] else None

        with _torch.function_modes_off():
            firsts = [each.grad_fn if isinstance(each, Tensor) else each.node for each in roots]
        units = {each: unit_of(each) for each in nodes_behind(firsts)}
        edges = ((own, e) for node, own in units.items() for e, _ in node.next_functions)
        entries: set[Any] = {*firsts, *(node for own, node in edges if units.get(node) is not own)}
        for node in entries:
            if (unit := units.get(node)) is not None:
                cleanup.add(node.register_prehook(partial(self._enter, unit)).remove)

    def _enter(self, unit: Unit, gradients: Any) -> None:
        if self._in_backward is not unit or unit not in self._present:
            self.turn_to(unit, is_forward=False)

    def recover(self) -> None:
        """A step begins. Ctrl-C may have ended the last inside a layer."""
        if _torch.backward_number() < 0 and any(each.first_nodes for each in self._present):
            for each in self._present:
                each.first_nodes.clear()
            self.clear()

    def originals(self, tensor: Tensor) -> list[Original]:
        weight = self._by_storage.get(_torch.storage_id(tensor))
        return [] if weight is None else [weight.aliases]

    def before_assignment(self, tensor: Tensor, data: Any) -> None:
        """`swap_out` will see that."""

    def after_step(self, storage_ids: Set[int]) -> None:
        """No optimizer steps a frozen weight."""

    def following(self, unit: Unit, is_forward: bool) -> Unit | None:
        """The next that has to be fetched."""
        place = self.units.index(unit)
        rest = self.units[place + 1 :] if is_forward else self.units[:place][::-1]
        return next((each for each in rest if not each.stays), None)

    def turn_to(self, unit: Unit, is_forward: bool) -> None:
        if (number := _torch.backward_number()) < 0:
            self._in_backward, self._for_later = None, set()
        if not is_forward:
            self._in_backward = unit
            self._for_later.update([unit] if torch.is_grad_enabled() else ())
        is_rerun = is_forward and number >= 0
        following = self.following(self._in_backward or unit, is_forward and not is_rerun)
        self.clear(unit, keeping=following)
        writes.listen(self, reads_statistics=False)
        self._present.add(unit)
        unit.arrive()
        if following is not None:
            self._present.add(following)
            following.prefetch()

    def _end_backward(self) -> None:
        self._in_backward = None
        self.clear()

    def clear(self, *needed: Unit, keeping: Unit | None = None) -> None:
        """Free all that is not in use."""
        for unit in self._present.difference(needed, self._for_later, (keeping, self._in_backward)):
            if not unit.first_nodes:
                unit.leave()
                self._present.remove(unit)
        if not self._present:
            writes.stop_listening(self)

    def set_stays(self, unit: Unit, stays: bool) -> None:
        unit.stays = stays
        if unit not in self._present:
            if stays:
                unit.arrive()
            unit.leave()
