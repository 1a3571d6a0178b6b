"""Write down a live step as a `Step`, for the solvers.

Forward is listed call by call, with a `hold` wherever the user's Python lets go of a tensor.
Backward is autograd's own, and we can act in it only when it asks for a saved tensor. So it is
listed in *stages*, each from one autograd node that does so to the next.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..costs import measure
from ..ir import Buffer, Call, Layout, Output, Ref, View, Write, hold, map_leaves
from ..ir.sizes import layout_of
from ..layers.programs import Sized
from ..offload.setting import Offload
from ..planning.prepared import Prepared
from .demands import Demand
from .keys import plain
from .ledger import Block, Ledger
from .recorded import RecordedStep, RecordedTable
from .scopes import ModulePosition
from .thinning import in_tiers
from .values import Value

_PLAIN = (int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def unseen() -> None:
    """Stands for whatever took or wrote a storage without being an operator of this step."""


@dataclass
class _Stage:
    """A recorded stretch of backward. `top_bytes` is the most that it held beside the tape's
    values, and `end_bytes` the last."""

    name: str
    scope: str
    reads: list[Buffer] = field(default_factory=list)
    made: list[Buffer] = field(default_factory=list)
    freed: list[Buffer] = field(default_factory=list)
    demands: list[Demand] = field(default_factory=list)
    top_bytes: int = 0
    end_bytes: int = 0
    in_block: int = 0  # how many of its `demands` are a block's


class Record:
    """Writes down one live step, so that it can be planned. Storages that hold no value of the
    tape, such as gradients, are *loose*: their lives are facts that no plan changes.

    Attributes:
        buffers: Those of the tape's values, by number.
        positions: Where each of those was made.
        tiers: Once it is finished, the buffers that have been split off each layer's bundle.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, ledger.freed = ledger, []
        self.buffers: dict[int, Buffer] = {}
        self.positions: dict[Buffer, ModulePosition] = {}
        self.tiers: dict[Buffer, list[Buffer]] = {}
        self._tiered: dict[Buffer, Sized] = {}
        self._calls: list[Call] = []
        self._demands: list[Demand | None] = []
        self._sizes: dict[Buffer, int] = {}
        self._open: dict[Buffer, Block] = {}  # the values that the user may still hold
        self._loose: dict[int, tuple[Block, Buffer]] = {}
        self.loose_bytes = 0
        self._sources: dict[int, tuple[Block, Buffer]] = {}
        self._source_list: list[Buffer] = []
        self._weights: dict[Buffer, Tensor | None] = {}
        self._leaves: set[Buffer] = set()
        self._cached: list[Buffer] = []
        self._marked: set[Buffer] = set()
        self._bundles: set[Buffer] = set()
        self._stages: list[_Stage] = []
        self._tangents: list[Buffer] = []
        self._gradients: dict[int, Buffer] = {}
        self._outputs: list[Buffer] = []
        for block in list(ledger.blocks.values()):
            self.appear(block)

    def refs(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments of a call that is about to run."""
        self.settle()
        return map_leaves(self._ref, (args, kwargs))

    def _ref(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, (*_PLAIN, torch.Generator)) else None
        if (leaf := plain(leaf)) is None:
            return None
        block, layout = self._ledger.blocks[_torch.storage_id(leaf)], layout_of(leaf)
        buffer = self.buffers.get(block.cell.value.number) or self._source(block, leaf)
        if layout == buffer.layout:
            return Ref(buffer)
        geometry = list(layout.shape), list(layout.stride), layout.offset
        return Ref(
            buffer, View(None, torch.ops.aten.as_strided.default, geometry, {}, None, layout)
        )

    def _source(self, block: Block, tensor: Tensor) -> Buffer:
        if id(block) not in self._sources:
            base = _torch.base_of(tensor)
            base = base if _torch.is_ordinary(base) else tensor
            buffer = Buffer(layout_of(base), 0, source=len(self._source_list))
            self._sources[id(block)] = block, buffer
            self._source_list.append(buffer)
            if _torch.is_weight(tensor):
                self._weights[buffer] = base
        return self._sources[id(block)][1]

    def call(
        self,
        call: Call,
        repeats: bool,
        demand: Demand | None,
        position: ModulePosition,
        made: Sequence[tuple[tuple[int, ...] | Value, Value, Tensor | None]],
        loose: Sequence[Block] = (),
    ) -> None:
        """Each of `made` has its place in the result, or else the value that it replaced."""
        outputs, writes = [], []
        for place, (origin, value, tensor) in enumerate(made):
            assert value.block is not None
            before = self.buffers.get(origin.number) if isinstance(origin, Value) else None
            if before is None:
                buffer = self._buffer(value.block, tensor)
                outputs.append(Output(buffer, () if isinstance(origin, Value) else origin))
            else:
                buffer = replace(before, nbytes=value.size)
                self._sizes[buffer] = value.block.nbytes
                self._open.pop(before, None)
                writes.append(Write(before, buffer))
                if all(ref.buffer is not before for ref in call.refs):
                    call = replace(call, args=(*call.args, Ref(before)))
            self.buffers[value.number], self._open[buffer] = buffer, value.block
            self.positions[buffer] = position, place
        outputs += [Output(self._loosen(block)) for block in loose if block.nbytes]
        rerunnable = repeats and bool(made) and not loose
        if not rerunnable:
            self._leaves.update(self.buffers[value.number] for _, value, _ in made)
        self._add(
            replace(call, outputs=(*outputs,), writes=(*writes,), rerunnable=rerunnable), demand
        )

    def block(
        self,
        call: Call,
        repeats: bool,
        demand: Demand,
        position: ModulePosition,
        made: Sequence[tuple[tuple[int, ...] | Value, Value, Tensor | None]],
        may_chain: bool,
    ) -> None:
        """A call whose first result is its bundle. With `may_chain`, the rest can be rerun too."""
        self.call(call, repeats, demand, position, made)
        bundle, *results = (self.buffers[value.number] for _, value, _ in made)
        self._sizes[bundle] = bundle.nbytes
        self._bundles.add(bundle)
        del self._open[bundle]
        if not may_chain:
            self._leaves.update(results)

    def has_tiers(self, bundle: Value, sized: Sized) -> None:
        self._tiered[self.buffers[bundle.number]] = sized

    def cache(self, nbytes: int, device: torch.device) -> None:
        """Autocast holds this much of the last bundle until forward ends, dropped or not."""
        buffer = Buffer(Layout((nbytes,), (1,), 0, torch.uint8, device), nbytes)
        self._sizes[buffer] = nbytes
        self._cached.append(buffer)
        scope = self._calls[-1].scope
        self._add(Call(unseen, (), outputs=(Output(buffer),), scope=scope, rerunnable=False))

    def place(self) -> int:
        self.settle()
        return len(self._calls)

    def go_back(self, place: int, first: int) -> tuple[list[Buffer], list[Block]]:
        """Forget the calls since `place`, and the values from `first` on. Gives the older buffers
        that those calls read, and the loose storages that they have left."""
        self.settle()
        calls = self._calls[place:]
        del self._calls[place:], self._demands[place:]
        made = {each for call in calls for each in call.made}
        self.buffers = {number: each for number, each in self.buffers.items() if number < first}
        for each in made:
            self._open.pop(each, None)
            self.positions.pop(each, None)
        loose = [block for block, buffer in self._loose.values() if buffer in made]
        for block in loose:
            self.loose_bytes -= self._sizes[self._loose.pop(id(block))[1]]
        read = dict.fromkeys(ref.buffer for call in calls for ref in call.refs)
        return [each for each in read if each not in made and each.source is None], loose

    def hold(self, buffers: list[Buffer]) -> None:
        """These have been needed up to here."""
        if buffers:
            scope = self._calls[-1].scope
            self._add(Call(hold, tuple(map(Ref, buffers)), scope=scope, rerunnable=False))

    def may_rerun(self, value: Value) -> bool:
        """Whether a plan could have it made again, whatever the plan now followed does."""
        buffer = self.buffers.get(value.number)
        return buffer is not None and buffer not in self._leaves

    def _add(self, call: Call, demand: Demand | None = None) -> None:
        self._calls.append(call)
        self._demands.append(demand)

    def _buffer(self, block: Block, tensor: Tensor | None = None) -> Buffer:
        storage = block()
        assert storage is not None
        flat = Layout((storage.nbytes(),), (1,), 0, torch.uint8, storage.device)
        buffer = Buffer(flat if tensor is None else layout_of(tensor), storage.nbytes())
        self._sizes[buffer] = block.nbytes
        return buffer

    def _loosen(self, block: Block, tensor: Tensor | None = None) -> Buffer:
        buffer = self._buffer(block, tensor)
        self._loose[id(block)] = block, buffer
        self.loose_bytes += block.nbytes
        return buffer

    def appear(self, block: Block, tensor: Tensor | None = None) -> None:
        """A loose storage has been taken."""
        if not block.nbytes or block() is None:
            return
        self.settle()
        buffer = self._loosen(block, tensor)
        if self._stages:
            self._stages[-1].made.append(buffer)
            self.reach(0)
        elif self._calls and self._calls[-1].op is unseen:
            self._calls[-1] = replace(
                self._calls[-1], outputs=(*self._calls[-1].outputs, Output(buffer))
            )
        else:
            self._add(Call(unseen, (), outputs=(Output(buffer),), rerunnable=False))

    def disown(self, value: Value) -> None:
        """Its storage has turned out to be a weight's."""
        if (buffer := self.buffers.pop(value.number, None)) and buffer in self._open:
            block = self._open.pop(buffer)
            self._leaves.add(buffer)
            self._loose[id(block)] = block, buffer
            self.loose_bytes += self._sizes[buffer]

    def keep(self, value: Value, is_marked: bool = False) -> None:
        """It may not be made again."""
        if buffer := self.buffers.get(value.number):
            self._leaves.add(buffer)
            if is_marked:
                self._marked.add(buffer)

    def settle(self) -> None:
        """Note what has been let go of since the last call."""
        gone, freed = [], self._ledger.freed
        while freed:
            if found := self._loose.pop(id(freed.pop()), None):
                gone.append(found[1])
                self.loose_bytes -= self._sizes[found[1]]
        if self._stages:
            self._stages[-1].freed += gone
            return
        for buffer, block in list(self._open.items()):
            if (storage := block()) is None or not _torch.is_viewed(storage):
                del self._open[buffer]
                last = self._calls[-1]
                if buffer not in last.made and all(ref.buffer is not buffer for ref in last.refs):
                    gone.append(buffer)
        self.hold(gone)

    def turn(self) -> None:
        """Backward begins. What the user holds now is taken to be held to the end."""
        self.settle()
        self.hold(self._cached)
        self._outputs = list(self._open)
        self.stage("backward", "")

    def stage(self, name: str, scope: str) -> None:
        self._end_stage()
        self._stages.append(_Stage(name, scope, top_bytes=self.loose_bytes))

    def _end_stage(self) -> None:
        if self._stages:
            self.settle()
            self._stages[-1].end_bytes = self.loose_bytes

    def read(self, value: Value) -> None:
        if (buffer := self.buffers.get(value.number)) is None:
            return
        if self._stages:
            self._stages[-1].reads.append(buffer)
        else:  # forward takes a gradient of its own
            self._leaves.add(buffer)
            self._add(Call(hold, (Ref(buffer),), rerunnable=False))
            if value.block is not None:
                self._open[buffer] = value.block

    def reach(self, nbytes: int, demand: Demand | None = None) -> None:
        """A call of backward has taken `nbytes`, beside what was there before it."""
        if not self._stages:  # a hook is running a forward, while another thread's backward goes on
            return
        stage = self._stages[-1]
        stage.top_bytes = max(stage.top_bytes, self.loose_bytes + nbytes)
        if demand:
            stage.demands.append(demand)

    def reach_in_all(self, nbytes: int) -> None:
        """The backward of a block has ended, which at most held `nbytes` with its bundle."""
        if self._stages:
            stage = self._stages[-1]
            stage.top_bytes, stage.in_block = max(stage.top_bytes, nbytes), len(stage.demands)

    def arrive(self, block: Block, tensor: Tensor) -> None:
        """A gradient comes in from outside."""
        self.appear(block, tensor)
        if len(self._stages) == 1 and id(block) in self._loose:
            self._tangents.append(self._stages[0].made.pop())

    def gradient(self, weight: Tensor, block: Block | None, is_added: bool) -> None:
        """One that is added to an earlier gradient is planned for as if it were new."""
        own = self._ledger.blocks.get(_torch.storage_id(weight))
        if own is not None and (found := self._loose.get(id(block))):
            source = self._source(own, weight).source
            assert source is not None
            self._gradients[source] = found[1]
            if is_added:
                del self._loose[id(block)]

    def finish(
        self,
        unread: Sequence[Value],
        offload: Offload | None,
        on_tape: dict[str, str],
        no_graph: dict[str, str],
        needs_tiles: bool,
    ) -> Prepared:
        """The `unread` values are still saved, by nodes that backward did not reach."""
        self._end_stage()
        self._ledger.freed = None
        stages = self._stages
        fixed = self._leaves.union(self._outputs)
        self._split_blocks(fixed)
        dying = self._split_tiers()
        forward = [
            replace(call, rerunnable=False) if not fixed.isdisjoint(call.made) else call
            for call in self._calls
        ]
        freed = {each for stage in stages for each in stage.freed}
        backward = []
        for stage in stages:
            passing = set(stage.made).intersection(stage.freed)
            gone = [each for each in stage.freed if each not in passing]
            outputs = tuple(Output(each) for each in stage.made if each not in passing)
            tiers = [tier for each in stage.reads for tier in self.tiers.get(each, ())]
            refs = tuple(map(Ref, dict.fromkeys(stage.reads + tiers + gone)))
            call = Call(_named(stage.name), refs, {}, outputs, (), stage.scope, rerunnable=False)
            backward.append(call)
            dying[call] = [*gone, *self._bundles.intersection(stage.reads), *dict.fromkeys(tiers)]
        lasting = {each for stage in stages for each in stage.made}.union(self._tangents) - freed
        lasting.update(buffer for _, buffer in self._loose.values())
        lasting |= _leaves_behind([self.buffers.get(each.number) for each in unread], forward)
        sources = self._source_list
        step = RecordedStep(
            sources=tuple(sources),
            symbols=(),
            forward=tuple(forward),
            outputs=tuple(map(Ref, self._outputs)),
            differentiable=1,
            tangents=dict(enumerate(self._tangents)),
            backward=tuple(backward),
            gradients={s: Ref(each) for s, each in self._gradients.items() if each not in freed},
            marked=frozenset(self._marked),
            lasting=frozenset(lasting),
            on_tape=tuple(on_tape.items()),
            no_graph=tuple(no_graph.items()),
            needs_tiles=needs_tiles,
            weights=frozenset(each.source for each in self._weights if each.source is not None),
        )
        on_card, beside = self._ledger.on_card, self._ledger.lasting_bytes
        demands = [[*(each.parts or [each])] if each else [] for each in self._demands]
        in_blocks = [len(each.parts) if each else 0 for each in self._demands]
        in_blocks += [0, *(stage.in_block for stage in stages)]
        workspaces = [
            each.workspace_bytes if each and (each.device.type == "cuda") == on_card else 0
            for each in self._demands
        ]
        demands += [[], *(stage.demands for stage in stages)]
        workspaces += [0, *(max(stage.top_bytes - stage.end_bytes, 0) for stage in stages)]
        workspaces = [each + beside for each in workspaces]
        weights: Any = {each.source: weakref.ref(tensor) for each, tensor in self._weights.items()}
        table = RecordedTable(step, self._sizes, demands, in_blocks, workspaces, dying)
        table.movable = table.movable.intersection(self.buffers.values())
        return Prepared(step, table, weights, measure.environment(table.device), offload, "live")

    def _split_blocks(self, fixed: set[Buffer]) -> None:
        """A block with a result that must be kept can still be rerun for its bundle."""
        rows, self._calls, self._demands = zip(self._calls, self._demands, strict=True), [], []
        for call, demand in rows:
            is_block = demand and demand.parts and call.rerunnable
            if not (demand and is_block and fixed.intersection(call.made[1:])):
                self._add(call, demand)
                continue
            bundle, *results = call.outputs
            own_bytes = self._sizes[bundle.buffer]
            own = Demand.of_all([*demand.parts], demand.device, own_bytes, demand.total_bytes)
            self._add(replace(call, outputs=(bundle,)), own)
            self._add(replace(call, op=unseen, outputs=(*results,), rerunnable=False))

    def _split_tiers(self) -> dict[Call, list[Buffer]]:
        """Gives what the last call of each such layer frees."""
        rows, self._calls, self._demands = zip(self._calls, self._demands, strict=True), [], []
        dying = {}
        for call, demand in rows:
            bundle = call.made[0] if call.made and call.rerunnable else None
            if demand is None or bundle is None or bundle not in self._tiered:
                self._add(call, demand)
                continue
            result_bytes = sum(map(self._sizes.__getitem__, call.made[1:]))
            split = in_tiers(call, demand, self._tiered[bundle], result_bytes)
            for each in split.calls:
                self._add(*each)
            self._sizes |= split.sizes
            self.tiers[bundle], dying[self._calls[-1]] = split.tiers, split.passing
        return dying


def _leaves_behind(buffers: list[Buffer | None], forward: list[Call]) -> set[Buffer]:
    """What must be held so that these can be had at any time."""
    needed, leaves = set(buffers), set()
    for call in reversed(forward):
        if wanted := needed.intersection(call.made):
            if call.rerunnable:
                needed.update(ref.buffer for ref in call.refs)
            else:
                leaves |= wanted
    return leaves  # type: ignore[return-value]


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Callable[..., Any]:
    def stage(*tensors: Any) -> None:
        """Stands for a stretch of autograd's own backward."""

    stage.__name__ = stage.__qualname__ = "".join(c if c.isalnum() else "_" for c in name)
    return stage
