"""Run a layer's graph off the tape, and stand it there as one operation."""

import weakref
from typing import Any

from torch import Tensor

from .. import _torch
from ..ir.blocks import Kind
from ..layers.calls import LayerCall
from ..tracing.bundles import unbundled
from ..tracing.cleanup import Cleanup, with_cleanup
from . import standing
from .blocks import BlockCall
from .dice import Dice
from .layer_frame import LayerFrame, LayerRecipe, count, unwatched
from .profiles import Profile
from .reads import Reads
from .tape import Tape
from .thinning import Thinning


class LayerBlock(BlockCall):
    """One call of a layer that has a graph. Its guard has already looked at its modules."""

    def __init__(self, tape: Tape, call: LayerCall) -> None:
        self._layer = call.bound
        super().__init__(tape, Kind.LAYER, call.bound.module, tuple(call.inputs))

    def stand_for(self, profile: Profile, cleanup: Cleanup) -> Any:
        tape, run, layer = self.tape, self.first, self._layer
        contents, first_node = tape.contents, _torch.next_node_number()
        tape.ledger.follow_allocator(tape.enforcer.cards.used)
        frame, dice = LayerFrame(tape, layer), Dice(layer)
        run.read = [*run.args, *([] if profile.uses_fsdp else layer.constants)]
        with _torch.modes_off(), _torch.function_modes_off():
            earlier = contents.originals(run.read)

        def work(cleanup: Cleanup) -> tuple[Tensor, ...]:
            unwatched(cleanup)
            _torch.push_saved_tensor_hooks(cleanup.add, frame.pack, frame.unpack)
            return layer.run(*run.args, keeper=frame)

        cleanup.add(tape.enforcer.after_unwatched, run.signature.name)
        outputs = with_cleanup(work)
        with _torch.modes_off(), _torch.function_modes_off():
            if not dice.settle():
                run.may_rerun = tape.profiles.for_graphs = False
            bundle = frame.hidden.pop()
            count(tape, unbundled(bundle.untyped_storage()))
            run.made, run.graph = dict(enumerate(outputs)), layer.guarded.program.graph
            cast_bytes = layer.cast_bytes(run.args) if contents.step.record else 0
            run.bundle_bytes, run.spared_bytes = bundle.nbytes, layer.spared_bytes - cast_bytes
            frame.nodes = range(first_node, _torch.next_node_number())
            operands = standing.operands_of(tape, run) if run.may_rerun else {}
            frame.args = standing.arguments_of(run, operands)
            if run.may_rerun:
                reads = Reads([each for each in run.read if id(each) not in operands], (), earlier)
                frame.recipe = LayerRecipe(tape, layer, frame.args, dice, reads, profile.demand)
            standing.put_on_tape(tape, run, frame, profile, [*operands.values()], bundle)
            self._settle(frame, profile, frame.claim_visible([*operands.values()], outputs))
            if cast_bytes and (record := contents.step.record) is not None:
                record.cache(cast_bytes, layer.guarded.program.device)
        return outputs

    def _settle(self, frame: LayerFrame, profile: Profile, result_bytes: int) -> None:
        """`result_bytes` are those of the results that it has saved."""
        tape, run, layer, step = self.tape, self.first, self._layer, self.tape.contents.step
        frame.spare_bytes = max(profile.bundle_bytes - run.bundle_bytes - result_bytes, 0)
        frame.spare_bytes += max(profile.input_bytes - run.signature.nbytes, 0)
        frame.is_sure = step.record is None and tape.spares_the_host()
        step.has_left_the_tape = True
        step.is_exact &= not any(layer.guarded.program.graph)
        if frame.recipe is not None:
            frame.recipe.bundle = weakref.ref(frame.value)
            step.thin(frame.value, Thinning(layer.sized), (run.position, 0))
