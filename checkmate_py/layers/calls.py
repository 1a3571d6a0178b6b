"""Run a layer's program under autograd, inside a larger graph that is eager's own.

The outputs come from one node, whose backward only sets the program's going: autograd holds a
node's incoming gradients until it returns. A chain of pieces then hands the gradients over, with
an input for each use of a source. A node beside the chain saves the inputs, and a `Keeper` the
rest.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .. import _torch
from ..capture.layers import Arrival
from ..capture.uses import cached_cast
from ..guards.guard import Guard, Invocation
from ..guards.twins import Original
from ..ir import Buffer
from ..ir.draws import Draw
from ..regions.edits import RerunError
from ..tracing import writes
from ..tracing.bundles import bundled, unbundled
from ..tracing.refusal import refusal
from ..tracing.tree import flatten
from ..tracing.writes import is_same_place
from .programs import LayerProgram, Sized
from .replay import CallForm, LayerReplay
from .tiers import Refill

_IS_LEAF = attrgetter("is_leaf")
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
_PASS = "_checkmate_pass"  # an attribute of a token's gradient


@dataclass(eq=False)
class GuardedProgram:
    """A program, and the guard with which it serves one module.

    Attributes:
        leaves: Whether each source that autocast may cache is a leaf, as it must be for that.
        original: What another module must match to share the program, if this one was captured.
        arrival: How the gradients of this module's outputs last arrived.
    """

    program: LayerProgram
    guard: Guard
    leaves: dict[int, bool]
    original: Original | None = None
    arrival: Arrival | None = None

    def sources(self, invocation: Invocation) -> list[Tensor] | str:
        """The program's sources for this call, or else the name of what has changed."""
        sources = self.guard.sources(invocation)
        if isinstance(sources, str):
            return sources
        if not all(map(_IS_LEAF, sources[self.program.inputs :])):
            return "whether a weight is a leaf"
        if self.leaves:
            is_caching = torch.is_autocast_cache_enabled()
            if any((is_caching and sources[i].is_leaf) != was for i, was in self.leaves.items()):
                return "what autocast caches"
        return sources


class Keeper(Protocol):
    """Holds what a call saves until its backward."""

    def store(self, token: Tensor, visible: list[Tensor], hidden: Tensor) -> None:
        """`hidden` is a bundle."""

    def take(self) -> list[Tensor] | None:
        """All of them, in a list of the caller's own. None if eager's autograd had better serve."""

    def assigned(self) -> dict[int, tuple[Tensor, Tensor]]:
        """By its place, each input that has been given new data, with what forward read of it."""

    def give_up(self) -> None:
        """Eager's autograd is going to serve."""

    def advance(self, work: Callable[[], Any], handed: list[Tensor | None]) -> None:
        """Call `work`, which is a part of backward, and adds gradients to `handed`."""


class _WithAutograd:
    """Most tensors go as one bundle, since a hook would cost more than their kernels did."""

    def store(self, token: Tensor, visible: list[Tensor], hidden: Tensor) -> None:
        self._saved = _apply_saving(token, [*visible, hidden])

    def take(self) -> list[Tensor] | None:
        *kept, bundle = self._saved.grad_fn.saved_tensors
        kept += (hidden := unbundled(bundle.untyped_storage()))
        if not _torch.keeps_graph():
            hidden.clear()
            del self._saved
        return kept

    def assigned(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    def give_up(self) -> None:
        if not _torch.keeps_graph():
            del self._saved

    def advance(self, work: Callable[[], Any], handed: list[Tensor | None]) -> None:
        work()


@dataclass(eq=False, slots=True)
class BoundLayer:
    """A program with the weights of one call. It edits no attribute, and reads nothing of the
    module, so it does the same again whatever has become of that."""

    module: nn.Module
    guarded: GuardedProgram
    sized: Sized
    form: CallForm
    weights: list[Tensor]
    drawn: dict[Buffer, Draw] = field(default_factory=dict)
    spared_bytes: int = 0  # what it saves less than its exact program would

    @property
    def constants(self) -> list[Tensor]:
        """The weights and buffers that it does not move."""
        program = self.guarded.program
        if not program.moved:
            return self.weights
        moved = set(program.moved)
        return [each for at, each in enumerate(self.weights, program.inputs) if at not in moved]

    def cast_bytes(self, inputs: Sequence[Tensor]) -> int:
        """Of the copies that autocast keeps for it."""
        program, sources = self.guarded.program, [*inputs, *self.weights]
        pairs = zip(program.casts, program.cast_dtypes, strict=True)
        return sum(sources[source].numel() * dtype.itemsize for source, dtype in pairs)

    def run(self, *inputs: Tensor, keeper: Keeper | None = None) -> tuple[Tensor, ...]:
        """The graph's outputs, under autograd. Call it once, since it moves statistics."""
        program, sized, sources = self.guarded.program, self.sized, [*inputs, *self.weights]
        expected = program.backward(sized, self.guarded.arrival) or sized.backwards[None]
        assert expected is not None
        targets, uncast, token = list(sources), set(program.casts), None
        for piece in reversed(expected.pieces):
            # Autograd runs newer nodes first, so a cast's own backward follows its piece at once.
            for source in filter(uncast.__contains__, piece):
                targets[source] = cached_cast(sources[source])
                uncast.remove(source)
            token = _apply_piece(program.device, token, *map(targets.__getitem__, piece))
        for source in uncast:
            targets[source] = cached_cast(sources[source])
        casts = [targets[source] for source in program.casts]
        keeper = keeper or _WithAutograd()
        pending = _Pending(self, list(map(_IS_LEAF, targets)), keeper)
        if program.moved:
            writes.before_write(map(sources.__getitem__, program.moved))
        running = program.forward.run(sized.dimensions(program.forward), sources, casts, self.drawn)
        pending.inputs = _apply_saving(token, list(inputs))
        assert token is not None
        keeper.store(token, *self._divided(_advance(running)))
        return _apply_outputs(token, pending, program.outcome.differentiable, running)

    def run_for_hooks(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """For a checkpoint's rerun: it saves what `run` did, but has no backward of its own."""
        program, sources = self.guarded.program, [*inputs, *self.weights]
        casts = [cached_cast(sources[source]) for source in program.casts]
        dimensions = self.sized.dimensions(program.again)
        running = program.again.run(dimensions, sources, casts, self.drawn)
        visible, hidden = self._divided(_advance(running))
        token = _apply_saving(_ANCHOR, [*inputs, *visible, hidden])
        del visible, hidden
        return _apply_outputs(token, None, program.outcome.differentiable, running)

    def _divided(self, saved: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        visible = self.guarded.program.visible
        return saved[:visible], bundled(saved[visible:], max(self.sized.hidden_bytes, 1))

    def repeat(self, inputs: list[Tensor], is_whole: bool) -> tuple[Tensor, list[Tensor]]:
        """Without autograd, the bundle that `run` saves, and its outputs if it `is_whole`."""
        program, sources = self.guarded.program, [*inputs, *self.weights]
        with _torch.below_autograd(), _torch.autocast_off(), _torch.function_modes_off():
            pairs = zip(program.casts, program.cast_dtypes, strict=True)
            casts = [sources[source].to(dtype) for source, dtype in pairs]
            dimensions = self.sized.dimensions(program.again)
            running = program.again.run(dimensions, sources, casts, self.drawn)
            return self._divided(next(running))[1], next(running) if is_whole else []

    def refill(self, part: Refill, inputs: list[Any], given: list[Tensor]) -> list[Tensor]:
        """Run a part of forward again."""
        code, sources = part.code, [*inputs, *self.weights]
        return _advance(code.run(self.sized.dimensions(code), sources, given, self.drawn), 2)

    def called_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LayerCall | None":
        """None if the tensors among these arguments are not laid out as the first call's were."""
        tensors = flatten((args, kwargs))[0]
        if tuple((tuple(each.shape), each.stride()) for each in tensors) != self.sized.geometry:
            return None
        inputs = dict(zip(self.form.sources, tensors, strict=True))
        return LayerCall(self, list(inputs.values()), (args, kwargs))


class LayerCall(NamedTuple):
    """One call of a module's forward, as a graph."""

    bound: BoundLayer
    inputs: list[Tensor]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __call__(self) -> Any:
        return self.result(self.bound.run(*self.inputs))

    def result(self, outputs: Sequence[Tensor]) -> Any:
        """What forward returns."""
        bound, outcome = self.bound, self.bound.guarded.program.outcome
        sources = [*self.inputs, *bound.weights]
        return outcome.deliver(outputs, sources, bound.sized.sizes, self.arguments)


class _Pending:
    """What a call leaves for its backward. `inputs` is the result of the node that saved those.
    Only that and the `keeper` hold activations."""

    def __init__(self, call: BoundLayer, leaves: list[bool], keeper: Keeper) -> None:
        self.guarded, self._sized, self._leaves = call.guarded, call.sized, leaves
        self._program = program = call.guarded.program
        self._weights = call.weights
        with _torch.modes_off(), _torch.function_modes_off():
            self._versions = _torch.versions(call.weights)
            self._as_read = list(map(Tensor.detach, call.weights))
        self._replay = LayerReplay(call.module, call.form, program)
        self.inputs: Any = None
        self.keeper: Keeper | None = keeper

    def backward(self, gradients: Sequence[Tensor | None], handed: list[Any]) -> Iterator[None]:
        """Each step of the result adds the gradient of the next use to `handed`."""
        program, sized, inputs, keeper = self._program, self._sized, self.inputs, self.keeper
        if keeper is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved values have"
                " been freed. Specify retain_graph=True if you need to."
            )
        if not _torch.keeps_graph():
            self.inputs = self.keeper = None
        tangents = [each for each in gradients if each is not None]
        if not tangents:
            return self._handing([], handed)
        backward, new_inputs = None, keeper.assigned()
        assigned = [*self._assigned(), *new_inputs.values()]
        minds_autocast = not any(program.graph) and torch.is_autocast_enabled(program.device.type)
        needs_eager = torch.is_grad_enabled() or minds_autocast
        if not (needs_eager or assigned) and all(map(_is_plain, tangents)):
            self.guarded.arrival = program.arrival(sized, gradients)
            backward = program.backward(sized, self.guarded.arrival)
        kept = None if backward is None else keeper.take()
        if backward is None or kept is None:
            self._check_unedited({*range(len(self._leaves))}.difference(program.moved))
            keeper.give_up()
            sources = [*inputs.grad_fn.saved_tensors, *self._weights]
            for place, (tensor, _) in new_inputs.items():
                sources[place] = tensor
            found = self._replay.run(sources, gradients, self.guarded.sources, assigned)
            return self._handing(found, handed)
        self._check_unedited(program.reread)
        sources = [*[None] * program.inputs, *self._weights]
        run = partial(backward.code.run, backward.dimensions, sources, kept)
        if len(tangents) == len(gradients) or not any(program.graph):
            return run(tangents, self._leaves, handed)
        return self._with_zeros(run, gradients, handed)

    def _with_zeros(
        self, run: Callable[..., Iterator[None]], gradients: Sequence[Any], handed: list[Any]
    ) -> Iterator[None]:
        """An inexact program has one backward, for all its outputs. A source that leads only to
        those with no gradient still gets none."""
        program, sizes = self._program, self._sized.sizes
        layouts = [sizes.layout(each.layout) for each in program.outcome.refs]
        tangents = [
            torch.zeros(like.shape, dtype=like.dtype, device=like.device) if each is None else each
            for each, like in zip(gradients, layouts, strict=False)
        ]
        arrived = (at for at, each in enumerate(gradients) if each is not None)
        reached = set().union(*map(program.sources_behind.__getitem__, arrived))
        running = run(tangents, self._leaves, handed)
        del tangents, run
        for source, _ in zip(program.uses, running, strict=False):
            handed[-1] = handed[-1] if source in reached else None
            yield

    def _assigned(self) -> list[tuple[Tensor, Tensor]]:
        """Eager reads such a weight's new data where it saved the weight, and the old where it
        saved a view."""
        with _torch.modes_off(), _torch.function_modes_off():
            if all(map(Tensor.is_set_to, self._weights, self._as_read)):
                return []
            pairs = zip(self._weights, self._as_read, strict=True)
            return [(now, then) for now, then in pairs if not is_same_place(now, then)]

    def _check_unedited(self, sources: Collection[int]) -> None:
        if (versions := _torch.versions(self._weights)) == self._versions:
            return
        for place, (now, then) in enumerate(zip(versions, self._versions, strict=True)):
            if now != then and place + self._program.inputs in sources:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an"
                    f" inplace operation: a weight of shape {list(self._weights[place].shape)}"
                )

    def _handing(self, found: list[tuple[int, Any]], handed: list[Any]) -> Iterator[None]:
        """An inexact program has one use for each source, which takes the sum of all."""
        by_source, counts = defaultdict(list), Counter(self._program.uses)
        while found:
            source, gradient = found.pop()
            by_source[source].append(gradient)
        for source, terms in by_source.items():
            if len(terms) > counts[source]:
                terms[:] = [each for each in terms if each is not None]
                terms[:] = [reduce(torch.add, terms)] if terms else []
        return _one_by_one([by_source[source] for source in self._program.uses], handed)


def _one_by_one(uses: list[list[Tensor | None]], handed: list[Any]) -> Iterator[None]:
    for terms in uses:
        handed.append(terms.pop() if terms else None)
        yield


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and _torch.is_ordinary(tensor)


def _advance(running: Iterator[Any], steps: int = 1) -> Any:
    """The capture has already done whatever autograd, autocast and function modes would."""
    with _torch.below_autograd(), _torch.autocast_off(), _torch.function_modes_off():
        for _ in range(steps - 1):
            next(running)
        return next(running)


class _Piece(torch.autograd.Function):
    """Hands over some of the gradients. The token's gradient carries the backward under way."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, token: Tensor | None, *uses: Tensor) -> Tensor:
        ctx.count, ctx.is_last = len(uses), token is None
        ctx.set_materialize_grads(False)
        return torch.empty(0, dtype=torch.float32, device=device)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        if (carried := getattr(token, _PASS, None)) is None:
            raise refusal("a part of a layer's backward is run out of its turn", "Run it whole.")
        running, handed, keeper = carried
        keeper.advance(partial(_advance, running, ctx.count), handed)
        gradients = tuple(handed)
        handed.clear()
        if ctx.is_last:
            delattr(token, _PASS)
        return None, None if ctx.is_last else token, *gradients


class _Saving(torch.autograd.Function):
    """Saves the tensors in a list. No gradient comes this way."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return token.detach()


class _Outputs(torch.autograd.Function):
    """The node from which a layer's outputs come."""

    @staticmethod
    def forward(
        ctx: Any, token: Tensor, pending: _Pending | None, count: int, running: Iterator[Any]
    ) -> Any:
        # Autograd forbids editing a view that a Function returns.
        outputs = tuple(map(Tensor.detach, _advance(running)))
        ctx.pending, ctx.count = pending, count
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[ctx.count :])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None, None, None]:
        pending, handed = ctx.pending, list[Tensor | None]()
        if pending is None:
            raise RerunError(
                "a gradient is wanted of a tensor that a checkpoint made when backward ran it"
                " again: take it of the first run's"
            )
        token = torch.empty(0, dtype=torch.float32, device=pending.guarded.program.device)
        keeper = pending.keeper
        setattr(token, _PASS, (pending.backward(gradients[: ctx.count], handed), handed, keeper))
        return token, None, None, None


_apply_piece, _apply_saving, _apply_outputs = map(_torch.bare_apply, (_Piece, _Saving, _Outputs))
