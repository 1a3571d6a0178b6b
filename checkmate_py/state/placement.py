"""Decide what part of the training state waits on the host, and leave the rest to the step.

Where everything may fit, "auto" plans as it does without us, and we take over only if it misses.
Otherwise the first update moves all that can move. Its plan then shows what had better come back.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from ..budget import format_bytes
from ..costs import allocator, available
from ..costs import optimizer as optimizers
from ..errors import BudgetError
from ..live.adviser import Adviser
from ..offload.pool import Pool
from ..offload.setting import Offload
from ..planning import progress
from ..planning.hosted import Hosted
from ..planning.search import tighter
from ..planning.solution import Miss, Solution
from ..solvers.bounds import least_peak
from . import choosing, gradients, streaming, updates
from .choosing import Item, Kind, Moved, Pattern, Space, total
from .gradients import Gradients
from .homes import LEAST_BYTES, Homes, may_move
from .streaming import Stream
from .tensor import OnHost
from .updates import Updates

# What fragments leave of the device, and of the room that the step has there.
_SHARES = {"cpu": (0.9, 1.0), "expandable": (0.98, 0.85), "segments": (0.96, 0.75)}
_WINDOW_SHARE = 1 / 48
_LEAST_ROOM = 1 / 16  # with less than this for the step, "auto" is not tried alone
_RELIEF_SHARE = 1 / 32  # of the device, beyond what a step has just been found to lack
_TRIAL_SHARE = 1 / 10  # of the time limit


class Placement:
    """Where the state of one module or limit is.

    Attributes:
        moved: What waits on the host. It is None for as long as "auto" is in charge.
    """

    def __init__(
        self,
        adviser: Adviser,
        device: torch.device,
        module: nn.Module | None,
        optimizer: Optimizer | None,
    ) -> None:
        self._adviser, self._planner, self._device = adviser, adviser.planner, device
        self._module, self._optimizer, offload = module, optimizer, self._planner.request.offload
        assert offload is not None
        self._offload, self._host_bytes = offload, offload.capacity_bytes(device)
        taken_over = None if optimizer is None else Updates.of(optimizer)
        earlier = None if taken_over is None else taken_over.host
        if isinstance(earlier, Placement):
            earlier.give_up()
        if earlier is not None and earlier.homes.pool.device == device:
            self.homes = earlier.homes  # the optimizer's state waits there
            self.homes.pool.limit_bytes = self._host_bytes
        else:
            self.homes = Homes(Pool(device, self._host_bytes), 0)
        self._gradients, self._stream = Gradients(self.homes), Stream()
        self._updates: Updates | None = None
        self.moved: Moved | None = None
        self._owners = frozenset[tuple[Kind, int]]()  # of those
        self._space: Space | None = None
        self._weights: dict[int, Tensor] = {}  # the trained ones, by their ids
        self._needs: dict[int, tuple[int, int]] = {}  # the bytes of their state, and temporaries
        self._layers: list[streaming.Found] = []
        self._pattern, self._is_settled, self._capacity_bytes = Pattern(), False, 0
        self._trained: list[int] | None = None
        if module is not None:
            self._stream = Stream.of(module)
        if optimizer is not None and updates.treats_each_weight_alone(optimizer):
            self._updates = taken_over or Updates(optimizer, self)
            self._updates.host = self
        self._planner.request = replace(self._planner.request, may_move=True)
        adviser.relieve = self._relieve

    def give_up(self) -> None:
        """Move no more gradients."""
        for weight in self._weights.values():
            self._gradients.keep(weight)

    def load(self) -> None:
        """The module is about to go to the device. Hold back the weights that cannot."""
        space = self._survey()
        if not self._may_stay(space):
            self._stream_all(self._first_choice(space))

    def begin(self) -> None:
        """Move at once what surely must. The first step reads free memory again."""
        self.prepare()
        self._trained = None

    def prepare(self) -> None:
        """Call it before each step. Free memory is read again only if other weights are trained."""
        self._stream.recover()
        trained = [id(each) for each in self._all_weights() if each.requires_grad]
        if trained != self._trained:
            space = self._survey()
            if self.moved is not None or self._stream.units or not self._may_stay(space):
                self._move_all(space)
            self._space, self._trained = space, trained
        elif self._updates is None and _torch.backward_number() < 0:
            self._settle()

    def make_room(self) -> bool:
        """A step has been found not to fit. Gives whether it has more room from now on."""
        space, before = self._space, self.moved or frozenset()
        if space is None or space.fitting(math.inf, self._pattern, before) == before:
            return False
        self._move_all(space)
        return True

    def before_update(self) -> int | None:
        self.prepare()
        self._settle()
        self._adviser.steps = 0
        return None if self.moved is None or not self._space else self._space.step_bytes(self.moved)

    def moves_state_of(self, weight: Tensor) -> bool:
        return (Kind.STATE, id(weight)) in self._owners

    def update_bytes(self, weight: Tensor) -> int:
        state_bytes, nbytes = self._needs.get(id(weight), (0, 0))
        nbytes += weight.nbytes if (Kind.GRADIENT, id(weight)) in self._owners else 0
        return nbytes + (state_bytes if self.moves_state_of(weight) else 0)

    def _all_weights(self) -> list[Tensor]:
        found: list[Tensor] = [] if self._module is None else list(self._module.parameters())
        found += [] if self._optimizer is None else updates.weights_of(self._optimizer)
        return list(dict.fromkeys(found))

    def _survey(self) -> Space:
        """What may move, and what the device has beside all that may not."""
        request, device, optimizer = self._planner.request, self._device, self._optimizer
        link, items = self._offload.link(device), list[Item]()
        if request.costs != "profile":
            link = self._offload.estimated_link(device, request.costs)

        def add(kind: Kind, owner: object, sizes: list[int]) -> None:
            if sizes:
                copy_ns = sum(link.copy_ns(each, device) for each in sizes)
                items.append(Item(kind, id(owner), sum(sizes), copy_ns))

        weights = self._all_weights()
        self._weights = {id(each): each for each in weights if each.requires_grad}
        taken = {} if optimizer is None else optimizers.by_weight(optimizer)[1]
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        if not is_alone:  # DDP's reducer takes each gradient's storage, even on one rank
            self.give_up()
        trained_bytes = 0
        for key, weight in self._weights.items():
            nbytes = _local_bytes(weight)
            own = taken.get(weight)
            state = own.state if own else () if optimizer else (nbytes, nbytes)
            self._needs[key] = sum(state), sum(own.temporaries) if own else 0
            trained_bytes += nbytes + sum(state)
            if self._updates and own and may_move(weight):
                add(Kind.STATE, weight, [each for each in state if each >= LEAST_BYTES])
                add(Kind.GRADIENT, weight, [nbytes] if is_alone else [])
        units = self._stream.units
        self._layers = [] if units or self._module is None else streaming.layers_of(self._module)
        for unit in units:
            add(Kind.FROZEN, unit.module, [each.nbytes for each in unit.weights])
        for layer in self._layers:
            add(Kind.FROZEN, layer.module, [own[name].nbytes for own, name in layer.places])
        held_bytes = sum(map(_local_bytes, weights)) + trained_bytes + self._others_bytes(weights)
        usable_share, dense_share = self._read_the_device()
        free_bytes = int(usable_share * self._capacity_bytes) - (held_bytes - total(items))
        self.homes.window_bytes = int(_WINDOW_SHARE * self._capacity_bytes)
        needs = (sum(self._needs[key]) + _local_bytes(w) for key, w in self._weights.items())
        update_bytes = max(needs, default=0) if self._updates else 0
        needs_bytes = self.homes.window_bytes, update_bytes
        return Space(free_bytes, self._host_bytes, (*items,), *needs_bytes, dense_share)

    def _others_bytes(self, weights: list[Tensor]) -> int:
        """All that the device holds, or will, besides the weights, their gradients and state."""
        buffers = [] if self._module is None else list(self._module.buffers())
        if self._device.type != "cuda":
            return sum(each.nbytes for each in buffers)
        states = [] if self._optimizer is None else list(self._optimizer.state.values())
        known = [*weights, *(each.grad for each in weights if each.is_leaf)]
        known += (each for state in states if isinstance(state, dict) for each in state.values())
        here = (e for e in known if torch.is_tensor(e) and e.is_cuda and not isinstance(e, OnHost))
        known_bytes = sum(map(_local_bytes, here))
        known_bytes += sum(each.nbytes for each in self._stream.units if each.stays)
        coming_bytes = sum(each.nbytes for each in buffers if not each.is_cuda)
        return max(_torch.allocated_bytes(self._device) - known_bytes, 0) + coming_bytes

    def _read_the_device(self) -> tuple[float, float]:
        device, capacity = self._device, self._planner.request.budget.total or math.inf
        kind = "cpu"
        if device.type == "cuda":
            allocator.refresh()
            capacity = min(
                capacity, _torch.allocated_bytes(device) + available.on(device).total_bytes
            )
            kind = "expandable" if allocator.current().expandable else "segments"
        self._capacity_bytes = int(capacity)
        return _SHARES[kind]

    def _may_stay(self, space: Space) -> bool:
        """Whether the step has any chance with nothing moved."""
        room_bytes = space.room_bytes(frozenset())
        return room_bytes >= _LEAST_ROOM * self._capacity_bytes or (
            room_bytes > 0 and not space.items
        )

    def _first_choice(self, space: Space) -> Moved:
        """All that can move. It raises if that is not enough."""
        moved = space.fitting(math.inf, self._pattern)
        if space.room_bytes(moved) > 0 and space.step_bytes(moved) >= space.update_bytes:
            return moved
        if space.room_bytes(frozenset()) > 0:  # then the step itself will show what it needs
            return moved
        unlimited = replace(space, host_bytes=2**62)
        enough = unlimited.fitting(_LEAST_ROOM * self._capacity_bytes, self._pattern)
        lacks = max(
            -unlimited.room_bytes(enough), space.update_bytes - unlimited.step_bytes(enough)
        )
        device = f"{format_bytes(self._capacity_bytes)} on {self._device}"
        if lacks < 0:
            raise BudgetError(
                f"too little host memory: to train in {device}, at least"
                f" {format_bytes(total(enough))} must wait on the host, and offload may take only"
                f" {format_bytes(space.host_bytes)}. Give offload a larger size, or free memory.",
                self._capacity_bytes - space.room_bytes(moved),
            )
        raise BudgetError(
            f"training does not fit {device} by {format_bytes(lacks)}, before any activation and"
            f" with all on the host that can wait there. {self._obstacle()}",
            self._capacity_bytes + lacks,
        )

    def _obstacle(self) -> str:
        if self._optimizer is None:
            return "Give optimizer=, so that its state and the gradients can move too."
        if self._updates is None:
            return (
                f"The state of {type(self._optimizer).__name__} cannot, since it is not known to"
                " treat each weight alone. Use an optimizer of torch.optim or bitsandbytes."
            )
        return (
            "Trained weights stay on the device, and so do frozen ones outside the layers, all that"
            " FSDP2 holds, and gradients under DDP. Train fewer, or raise the budget."
        )

    def _move_all(self, space: Space) -> None:
        moved = self._first_choice(space)
        least = space.fitting(0, self._pattern)
        self._reserve(each for each in moved if each.kind is not Kind.STATE or each in least)
        if self._stream_all(moved):
            self._adviser.forget_blocks()
        self._space, self._is_settled = space, False
        self._apply(moved)
        self._adviser.plan_again()

    def _stream_all(self, moved: Moved) -> bool:
        owners = {each.owner for each in moved if each.kind is Kind.FROZEN}
        layers, self._layers = [each for each in self._layers if id(each.module) in owners], []
        for each in layers:
            self._stream.add(each, self.homes)
        return bool(layers)

    def _reserve(self, items: Iterable[Item]) -> None:
        """Frozen weights have their host memory from the moment that they leave."""
        nbytes = sum(each.nbytes for each in items if each.kind is not Kind.FROZEN)
        self.homes.pool.grow_to(nbytes)

    def _apply(self, moved: Moved) -> None:
        """What leaves goes first, and makes room for what comes back."""
        space, before = self._space, self._owners
        assert space is not None
        self.moved, self._owners = moved, frozenset((each.kind, each.owner) for each in moved)
        units = {id(each.module): each for each in self._stream.units}
        for item in sorted(space.items, key=lambda each: each not in moved):
            leaves, weight = item in moved, self._weights.get(item.owner)
            if item.kind is Kind.FROZEN and item.owner in units:
                self._stream.set_stays(units[item.owner], not leaves)
            elif weight is None or self._updates is None:
                continue
            elif item.kind is Kind.GRADIENT and leaves:
                self._gradients.move(weight)
            elif item.kind is Kind.GRADIENT:
                self._gradients.keep(weight)
                gradients.bring_back(weight)
            elif not leaves:
                self._updates.bring(weight)
            elif (item.kind, item.owner) not in before:
                self._updates.put_away(weight, {})
                self.homes.settle()
        self._publish()

    def _publish(self) -> None:
        """Tell the planner what is left for the step, and for offloading its activations."""
        space, moved = self._space, self.moved
        pattern, request = self._pattern, self._planner.request
        assert space is not None and moved is not None
        most = space.fitting(math.inf, pattern, moved)
        hosted = Hosted(
            self._capacity_bytes,
            max(space.step_bytes(moved), 1),
            total(moved, Kind.STATE),
            total(moved, Kind.GRADIENT),
            total(moved, Kind.FROZEN),
            fetched_bytes=sum(each.nbytes * pattern.fetches(each.kind) for each in moved),
            stored_bytes=sum(each.nbytes * pattern.stores(each.kind) for each in moved),
            steps=pattern.steps,
            unhidden_ns=pattern.unhidden_ns(moved),
            most_step_bytes=replace(space, slack_bytes=0).step_bytes(most),
        )
        offload = request.offload
        if request.hosted is None:
            left_bytes = self._host_bytes - total(most)
            offload = Offload(left_bytes) if left_bytes > space.window_bytes else None
        self._planner.request = replace(request, hosted=hosted, offload=offload, given=None)

    def _relieve(self, lacking_bytes: int) -> int | None:
        """In the middle of a step that has nothing left to drop. Gives its new budget."""
        if (space := self._space) is None:
            return None
        before, streamed = self.moved or frozenset(), {id(e.module) for e in self._stream.units}
        able = (e for e in space.items if e.kind is not Kind.FROZEN or e.owner in streamed)
        now = replace(space, items=(*able,))
        now = replace(now, free_bytes=space.free_bytes - total(space.items) + total(now.items))
        lacking_bytes += int(_RELIEF_SHARE * self._capacity_bytes)
        had_bytes, wanted_bytes = space.step_bytes(before), now.room_bytes(before) + lacking_bytes
        moved = now.fitting(wanted_bytes, self._pattern, before)
        if now.room_bytes(moved) < wanted_bytes:
            self._space = space = replace(space, slack_bytes=0)
        if space.step_bytes(moved) <= had_bytes:
            return None
        self._apply(moved)
        return space.step_bytes(moved)

    def _settle(self) -> None:
        """Once there is a plan, choose what had best wait on the host."""
        plan, space = self._adviser.solution, self._space
        if self._is_settled or plan is None or space is None or not self._adviser.steps:
            return
        self._is_settled = True
        if self.moved is None and plan.room is not None:  # "auto" has found room for everything
            return
        if self._device.type != "cuda":  # no allocator has told of what else the step reads
            unknown = 0 if self._module else plan.besides.weight_bytes - self._known_bytes()
            others_bytes = plan.besides.input_bytes + max(unknown, 0)
            space = replace(space, free_bytes=space.free_bytes - others_bytes)
        before = self.moved or frozenset()
        if self.moved is None and self._layers:
            self._space = space
            self.make_room()  # a step with its weights fetched must be recorded first
            return
        recorded_bytes = total(space.items, Kind.GRADIENT) - total(before, Kind.GRADIENT)
        pattern = Pattern(self._adviser.steps if self._updates else 1, plan.result.cost)
        floor_bytes = least_peak(plan.prepared.table.problem(plan.prices)) - recorded_bytes
        if self._device.type == "cuda":  # where the host could not keep up with layers on the tape
            floor_bytes = max(floor_bytes, self._adviser.profiles.needed_bytes() - recorded_bytes)
            space = space.with_slack(floor_bytes)
        with progress.shown(), self._planner.warner.in_charge():
            moved = choosing.best(
                space,
                pattern,
                max(floor_bytes, space.window_bytes),
                lambda room_bytes: self._time_within(plan, room_bytes + recorded_bytes),
            )
        self._reserve(moved)
        self._space, self._pattern = space, pattern
        if self._device.type == "cuda":  # what comes back is to stay, and must pin no large segment
            torch.cuda.empty_cache()
        self._apply(moved)
        if moved != before:
            self._adviser.plan_again()

    def _known_bytes(self) -> int:
        return sum(map(_local_bytes, self._all_weights()))

    def _time_within(self, plan: Solution, budget_bytes: int) -> int | None:
        if budget_bytes >= plan.peak_bytes and not plan.saves_memory:
            return plan.result.cost
        effort = self._planner.request.effort.without_proof(_TRIAL_SHARE)
        found = tighter(plan, plan.budget_bytes - budget_bytes, effort)
        return None if isinstance(found, Miss) else found.result.cost


def _local_bytes(tensor: Tensor) -> int:
    """FSDP2's weights say the size of the whole."""
    local = getattr(tensor, "to_local", None)
    return tensor.nbytes if local is None else local().nbytes
