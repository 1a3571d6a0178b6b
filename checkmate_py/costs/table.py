"""Price a step's calls at given input sizes, and pose them as a `Problem`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..errors import UnsupportedError
from ..ir import Buffer, Call, Layout, Ref, Step, draws, map_leaves, operators
from ..ir.descriptions import describe
from ..ir.groups import Group
from ..ir.loops import Loop
from ..ir.sizes import Sizes
from ..solvers import HostPool, Operator, Problem, Schedule, simulate
from . import estimate, loops, measure, rates
from .kernel import Kernel, Operand, Weights, indexed
from .link import Link
from .memory import block_bytes
from .rates import Costs, Rates, Work

__all__ = ["Costs", "Prices", "Table"]


@dataclass(frozen=True)
class Prices:
    """The time and workspace of each call, and the size of each buffer. `restrided` buffers come
    from their kernels with other strides than the fakes had, and are copied so that the recorded
    views hold. With a `link`, buffers may wait in host memory."""

    cost_ns: tuple[int, ...]
    workspace_bytes: tuple[int, ...]
    buffer_bytes: tuple[int, ...]
    restrided: frozenset[int]
    link: Link | None = None


class _Quote(NamedTuple):
    """What one kernel costs, and how each of its outputs differs from the fake one."""

    cost_ns: int
    workspace_bytes: int
    output_bytes: tuple[int, ...]
    restrided: tuple[int, ...]
    corrected: dict[int, Layout]


_FREE = _Quote(0, 0, (), (), {})


def _paths(call: Call) -> tuple[Any, ...]:
    return tuple(path for _, path in call.outputs)


class Table:
    """Prices one step's calls and buffers for the solvers. With `abstract` no kernel is run, so
    workspace is unknown. `reserve` is held throughout."""

    def __init__(
        self,
        step: Step,
        abstract: bool,
        reserve: Sequence[Layout] = (),
        weights: Weights | None = None,
    ) -> None:
        self.step, self.abstract, self.reserve = step, abstract, reserve
        self._weights, self._backward = weights, frozenset(step.backward)
        self.buffers = [b for call in step.calls for b in call.made if b.source is None]
        self.index = {buffer: index for index, buffer in enumerate(self.buffers)}
        devices = dict.fromkeys(indexed(buffer.layout.device) for buffer in self.buffers)
        self.cards = [each for each in devices if each.type == "cuda"]
        self.device = self.cards[0] if self.cards else torch.device("cpu")
        distinct: dict[tuple[Kernel, Any], Call] = {}
        # Each call is priced as the first one that has its kernel and makes the same results.
        self._peers = {
            form: distinct.setdefault((self._kernel(form, {}), _paths(form)), form)
            for call in step.calls
            for form in (call, call.first)
            if form is not None and not form.is_marker
        }
        self._kernels = {call: kernel for (kernel, _), call in distinct.items()}
        self._last: dict[Call, tuple[Kernel, Work]] = {}  # at the sizes last priced
        self._timings: dict[Call, tuple[int, Work]] = {}  # each time, and the work that took it
        self._bodies: dict[Call, Table] = {}  # of the tile loops

    def body_of(self, call: Call) -> "Table":
        """A new table for the body of a tile loop, which may borrow the same weights."""
        sources = enumerate(ref.buffer.source for ref in call.args[2:])
        weights = self._weights or {}
        borrowed = {place: weights[source] for place, source in sources if source in weights}
        return _Body(call.op.body, self.abstract, weights=borrowed)

    def rates(self, costs: Costs) -> Rates:
        return rates.of(self.device, costs)

    def launches(self, sizes: Sizes) -> list[int]:
        """How many kernels the host launches for each call."""
        return [
            loops.launches(call.op, call.args[0], sizes.values)
            if isinstance(call.op, Loop)
            else int(not call.is_marker)
            for call in self.step.calls
        ]

    def host_calls(self, sizes: Sizes) -> list[int]:
        """What each call costs the host, in bare launches."""
        return self.launches(sizes)

    def unmeasured(self, sizes: Sizes, costs: Costs = "estimate") -> Problem:
        """The problem of an `abstract` table, which comes from shapes alone."""
        return self.problem(self.price(sizes, costs))

    def _kernel(self, call: Call, corrected: dict[Buffer, Layout]) -> Kernel:
        args, kwargs = (
            _corrected_arguments(call, corrected) if corrected else (call.args, call.kwargs)
        )
        kernel = Kernel.of(call.op, args, kwargs, self._weights)
        in_backward = kernel.device.type == "cuda" and call in self._backward
        return replace(kernel, switches=call.switches, in_backward=in_backward)

    def kernels_hash(self, sizes: Sizes) -> str:
        """Of every call's overload, strides, plain arguments and switches, on whichever card."""

        def plain(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return map_leaves(plain, tuple(leaf.layout))
            return leaf.type if isinstance(leaf, torch.device) else leaf

        places = {call: place for place, call in enumerate(self._kernels)}
        rows: list[tuple[Any, ...]] = [
            (
                kernel.op.__name__,
                map_leaves(plain, (kernel.args, kernel.kwargs)),
                kernel.switches,
            )
            for kernel in (each.at(sizes) for each in self._kernels.values())
        ]
        order = [places[peer] for peer in self._peers.values()]
        for call in (each for each in self._kernels if isinstance(each.op, Loop)):
            tile = next(call.op.tiles(call.args[0], sizes.values))
            rows.append(
                (Table(call.op.body, True).kernels_hash(Sizes(call.op.body.symbols, tile)),)
            )
        return hashlib.sha256(repr((rows, order)).encode()).hexdigest()

    def chooses_by_trial(self) -> bool:
        """Whether its workspace can differ in another process with all the same settings."""
        bodies = (self.body_of(call) for call in self._kernels if isinstance(call.op, Loop))
        by_trial = map(measure.chooses_by_trial, self._kernels.values())
        return any(by_trial) or any(body.chooses_by_trial() for body in bodies)

    @cached_property
    def outline(self) -> tuple[Operator, ...]:
        """The operators, without their prices."""

        def indices(buffers: list[Buffer]) -> tuple[int, ...]:
            return tuple(dict.fromkeys(self.index[b] for b in buffers if b.source is None))

        tangents = set(self.step.tangents.values())
        return tuple(
            Operator(
                f"{call.scope}:{call.label}",
                0,
                indices([ref.buffer for ref in call.refs]),
                indices(call.made),
                rerunnable=call.rerunnable,
                overwrites=indices([each for each in call.overwrites if each not in tangents]),
            )
            for call in self.step.calls
        )

    def frees(self, schedule: Schedule) -> list[set[Buffer]]:
        """What dies with each run. That does not depend on sizes, so nothing is priced."""
        nothing = (0,) * len(self.outline)
        link = Link(1, 0) if max(schedule) >= len(nothing) else None
        prices = Prices(nothing, nothing, (0,) * len(self.buffers), frozenset(), link)
        problem = self.problem(prices)
        return [{self.buffers[b] for b in dying} for dying in simulate(problem, schedule).frees]

    def problem(self, prices: Prices) -> Problem:
        rows = zip(self.outline, prices.cost_ns, prices.workspace_bytes, strict=True)
        priced = tuple(
            Operator(op.name, cost, op.inputs, op.outputs, workspace, op.rerunnable, op.overwrites)
            for op, cost, workspace in rows
        )
        results = frozenset(self.index[b] for b in self.step.results if b.source is None)
        start, host = len(self.step.forward) + 1, prices.link and self.host_pool(prices)
        return Problem(priced, prices.buffer_bytes, results, start, host=host)

    @cached_property
    def movable(self) -> frozenset[Buffer]:
        """The buffers that may wait in host memory. An announced one does not exist yet."""
        made = (b for call in self.step.forward if not call.announces for b in call.made)
        here = (each for each in made if indexed(each.layout.device) == self.device)
        return frozenset(here) - self.step.results

    def host_pool(self, prices: Prices) -> HostPool:
        link = prices.link
        assert link is not None
        costs = tuple(
            link.copy_ns(size, self.device) if buffer in self.movable else None
            for buffer, size in zip(self.buffers, prices.buffer_bytes, strict=True)
        )
        return HostPool(link.capacity_bytes, costs)

    def price(self, sizes: Sizes, costs: Costs) -> Prices:
        """Times are measured once. At other sizes they are scaled as their estimates scale."""
        if costs == "profile" and not (self._timings or self.abstract):
            self.price(sizes, "estimate")
            timed = measure.times_ns([kernel for kernel, _ in self._last.values()])
            for (call, (_, work)), ns in zip(self._last.items(), timed, strict=True):
                self._timings[call] = ns, work
        quotes: dict[Call, _Quote] = {}
        corrected: dict[Buffer, Layout] = {}
        nbytes: dict[Buffer, int] = {}
        restrided: set[int] = set()

        def quote(call: Call) -> _Quote:
            peer = self._peers[call]
            if corrected and any(ref.buffer in corrected for ref in call.refs):
                found = self._quote(call, self._kernel(call, corrected), sizes, costs)
            elif (found := quotes.get(peer, _FREE)) is _FREE:
                found = quotes[peer] = self._quote(peer, self._kernels[peer], sizes, costs)
            for (buffer, _), size in zip(call.outputs, found.output_bytes, strict=True):
                nbytes[buffer] = size
            if found.restrided or found.corrected:
                restrided.update(self.index[call.outputs[i].buffer] for i in found.restrided)
                corrected.update((call.outputs[i].buffer, v) for i, v in found.corrected.items())
            return found

        reserve = sum(self._held(sizes(each.nbytes), each.device) for each in self.reserve)
        times: list[int] = []
        workspaces = []
        for call in self.step.calls:
            first = quote(call.first) if call.first else _FREE
            own = quote(call) if call in self._peers else _FREE
            if call.first:
                times[-1] = max(first.cost_ns - own.cost_ns, 0)
            times.append(own.cost_ns)
            workspaces.append(max(own.workspace_bytes, first.workspace_bytes) + reserve)
            for before, after in call.writes:
                if before in nbytes:
                    nbytes[after] = nbytes[before]
            # A result may take over a storage larger than itself, as that of a reduced loss can be.
            if call.twin and not call.writes:
                for taken in call.overwrites:
                    result = call.outputs[0].buffer
                    nbytes[result] = max(nbytes[result], nbytes.get(taken, 0))
        held = tuple(
            nbytes[each] if each in nbytes else self._held(sizes(each.nbytes), each.layout.device)
            for each in self.buffers
        )
        return Prices(tuple(times), tuple(workspaces), held, frozenset(restrided))

    def _held(self, nbytes: int, device: torch.device) -> int:
        """A budget counts the accelerator's memory, if there is one."""
        return block_bytes(nbytes, device) if device.type == self.device.type else 0

    def _quote(self, call: Call, kernel: Kernel, sizes: Sizes, costs: Costs) -> _Quote:
        if isinstance(call.op, Loop):
            return self._quote_loop(call, sizes, costs)
        kernel = kernel.at(sizes)
        layouts = {path: sizes.layout(buffer.layout) for buffer, path in call.outputs}
        edits = call.writes and not layouts
        work = estimate.work_of(
            kernel, {(): sizes.layout(call.refs[0].layout)} if edits else layouts
        )
        is_here = kernel.device.type == self.device.type
        device = rates.of(kernel.device, costs if is_here else "estimate")
        cost_ns = device.ns(work)
        if self.abstract or describe(call.op).has_hidden_state:
            fake = tuple(self._held(sizes(b.nbytes), b.layout.device) for b, _ in call.outputs)
            if self.abstract:
                return _Quote(cost_ns, 0, fake, (), {})
            # Its real strides are unknown too, so each result is conformed to its fake's.
            workspace = measure.measure(kernel).workspace_bytes + measure.ALLOWANCE * sum(fake)
            return _Quote(cost_ns, workspace, fake, tuple(range(len(fake))), {})
        quote = self._measure(call, kernel, layouts)
        self._last[call] = kernel, work
        if costs == "profile" and call in self._timings:
            cost_ns = estimate.scaled_ns(*self._timings[call], work, device)
        return quote._replace(cost_ns=cost_ns)

    def _quote_loop(self, call: Call, sizes: Sizes, costs: Costs) -> _Quote:
        if call not in self._bodies:
            self._bodies[call] = self.body_of(call)
        body = self._bodies[call]
        priced = loops.price(
            call.op,
            call.args[0],
            sizes.values,
            lambda at: body.problem(body.price(at, costs)),
            body.rates(costs),
        )
        made = (self._held(sizes(b.layout.nbytes), b.layout.device) for b, _ in call.outputs)
        return _Quote(*priced, tuple(made), (), {})

    def _measure(
        self, call: Call, kernel: Kernel, layouts: dict[tuple[int, ...], Layout]
    ) -> _Quote:
        measured = measure.measure(kernel)
        workspace = measured.workspace_bytes if kernel.device.type == self.device.type else 0
        if measure.chooses_by_trial(kernel):  # a rerun is on autograd's thread, which chooses anew
            again = measure.measure(replace(kernel, in_backward=True))
            workspace = max(workspace, again.workspace_bytes)
        if self.device.type == "cpu" and operators.is_random(call.op, call.args, call.kwargs):
            workspace = max(workspace, draws.CPU_STATE_BYTES)
        if not call.writes or call.outputs:
            unasked = (value for path, value in measured.outputs.items() if path not in layouts)
            workspace += sum(self._held(size, layout.device) for layout, size in unasked)
        output_bytes, restrided, corrected = [], [], {}
        for place, (path, expected) in enumerate(layouts.items()):
            real, size = measured.outputs.get(path, (expected, 0))
            output_bytes.append(self._held(size, real.device))
            # Efficient attention's seed is on the host, though its fake is on the device.
            if (real.shape, real.dtype, real.device) != (
                expected.shape,
                expected.dtype,
                expected.device,
            ):
                corrected[place] = real
            elif 0 not in real.shape and (real.offset or not real.same_order(expected)):
                restrided.append(place)
                workspace += output_bytes[-1]
        return _Quote(0, workspace, tuple(output_bytes), tuple(restrided), corrected)


class _Body(Table):
    """Prices a tile loop's body, which is laid out as its fakes were, so those must be right."""

    def _measure(
        self, call: Call, kernel: Kernel, layouts: dict[tuple[int, ...], Layout]
    ) -> _Quote:
        quote = super()._measure(call, kernel, layouts)
        if quote.corrected:
            raise UnsupportedError(f"torch's fake tensors get a result of {call.name} wrong")
        return quote


def _corrected_arguments(call: Call, corrected: dict[Buffer, Layout]) -> tuple[Any, Any]:
    """For a call that reads a buffer whose fake had the wrong shape, dtype or device."""
    if isinstance(call.op, Loop):
        raise UnsupportedError("torch's fake tensors get an input of a tile loop wrong")
    if isinstance(call.op, Group):
        raise UnsupportedError(f"torch's fake tensors get an input of {call.name} wrong")

    def correct(leaf: object) -> object:
        if not isinstance(leaf, Ref) or leaf.buffer not in corrected:
            return leaf
        view = leaf.view
        while view is not None and view.op is torch.ops.aten.detach.default:
            view = view.parent
        if view is not None:
            raise UnsupportedError(
                f"cannot plan this step: {call.name} in {call.scope or 'the module'!r} reads a"
                " result whose shape or dtype torch's fake tensors get wrong. Plan a submodule"
                " that does not use it."
            )
        return Ref(replace(leaf.buffer, layout=corrected[leaf.buffer]))

    return map_leaves(correct, (call.args, call.kwargs))
