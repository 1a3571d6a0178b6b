"""Let a call stand on the tape as one operator: a *block*.

A call is first *surveyed*: it runs on the tape like any code. If it may be a block, what the tape
has noted of it is then replaced by one operation, which runs its Python again. Once its backward
has been measured too, a call that is alike and no longer runs off the tape, at eager's speed.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from .. import _torch
from ..ir.blocks import Graph, Kind
from ..tracing.bundles import is_bundle
from ..tracing.cleanup import Cleanup, with_cleanup
from .collapse import Surveyed
from .conditions import Conditions
from .frame import Frame, unpack
from .keys import is_ordinary, storage_ids
from .profiles import Profile
from .recipe import Kept, as_it_is_now, tensors_of
from .roll import Roll
from .scripts import Script
from .signatures import Signature
from .standing import FirstRun, stand
from .survey import Survey
from .tape import Tape
from .watching import off_tape

_LEAST_OPERATORS = 32  # in a custom function that is worth taking off the tape
_ESCAPED_SHARE = 1 / 32  # of what it saves, since each rerun would hand out as much again
_KEPT_SHARE = 1 / 16  # of the budget, for all that such functions make the step keep


def call(tape: Tape, kind: Kind, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`function(*args)`, as a block if it can be one. A custom function is never rerun."""
    return with_cleanup(BlockCall(tape, kind, function, args).run)


class BlockCall:
    """One call that may be a block, from its start until it stands on the tape."""

    def __init__(
        self,
        tape: Tape,
        kind: Kind,
        function: Callable[..., Any],
        args: tuple[Any, ...],
    ) -> None:
        self.tape, self._kind = tape, kind
        with _torch.function_modes_off():
            self.signature = signature = Signature(function, args)
        visits = tape.contents.step.visits
        visits[signature.owner] += 1
        position = signature.owner, visits[signature.owner]
        self._key: Hashable = position, signature.form, tape.current_setting_key()
        conditions = None if kind is Kind.LAYER else Conditions(signature.cells, signature.modules)
        for_reruns = tuple(map(as_it_is_now, args))
        self.first = FirstRun(kind, function, args, for_reruns, signature, position, conditions)

    def run(self, cleanup: Cleanup) -> Any:
        self.entrust(cleanup)
        if (profile := self.profile()) is not None and self.may_leave_the_tape(profile):
            return self.run_off_tape(profile)
        return with_cleanup(self._run_surveyed)

    def entrust(self, cleanup: Cleanup) -> None:
        with _torch.modes_off(), _torch.function_modes_off():
            self.tape.contents.check_those_let_go()
            for each in filter(is_ordinary, self.signature.tensors):
                self.tape.contents.entrust(each, cleanup)

    def profile(self) -> Profile | None:
        profiles = self.tape.profiles
        profile = profiles.nearest(self._key, self.signature.lengths)
        # What has changed one call's work may have changed that of the next, at every length.
        runs_python = self._kind is not Kind.LAYER
        is_in_doubt = runs_python and self.tape.contents.step.has_met_a_change
        if is_in_doubt or (profile and profile.has_changed(minds_modules=runs_python)):
            profiles.forget(self._key)
            return None
        return profile

    def remember(self, profile: Profile) -> None:
        tape, step = self.tape, self.tape.contents.step
        tape.profiles.add(self._key, self.signature.lengths, profile)
        step.profiles.append(profile)
        step.spares_the_host |= self._kind is Kind.LAYER or tape.spares_the_host()

    def is_too_large(self) -> bool:
        return self.tape.profiles.is_too_large(self._key, self.signature.lengths)

    def may_leave_the_tape(self, profile: Profile) -> bool:
        tape, enforcer = self.tape, self.tape.enforcer
        if tape.contents.step.has_met_a_change or not (
            tape.spares_the_host() and profile.is_steady
        ):
            return False
        if self._kind is Kind.FUNCTION and not self._may_be_kept(profile):
            return False
        return enforcer.may_take(profile.demand.total_bytes)

    def _may_be_kept(self, profile: Profile) -> bool:
        step, most = self.tape.contents.step, self.tape.enforcer.ceiling.most_bytes
        return step.kept_bytes + profile.kept_bytes <= _KEPT_SHARE * most < math.inf

    def run_off_tape(self, profile: Profile) -> Any:
        return with_cleanup(partial(self.stand_for, profile))

    def _new_frame(self, cleanup: Cleanup) -> Frame:
        frame = Frame(self.tape)
        cleanup.add(frame.dissolve)
        return frame

    def stand_for(self, profile: Profile, cleanup: Cleanup) -> Any:
        """Run it unwatched, and put it on the tape as one operation."""
        tape, run, frame = self.tape, self.first, self._new_frame(cleanup)
        ledger, step, first_node = tape.ledger, tape.contents.step, _torch.next_node_number()
        ledger.follow_allocator(tape.enforcer.cards.used)
        assert run.conditions is not None
        roll = Roll(run.conditions, profile.modules.living())
        run.read = [*map(run.signature.tensors.__getitem__, profile.reads)]
        run.read += profile.living_weights()
        if self._kind is Kind.CHECKPOINT:
            profiles = tape.profiles
            if profile.takes_graphs and profiles.for_graphs and not profiles.no_exact_graphs:
                run.script = Script(tape.profiles.graphs)
            frame.most_saves = max(profile.saves.values())
            frame.profile_bytes = profile.demand.workspace_bytes
        with _torch.modes_off(), _torch.function_modes_off():
            versions, run.earlier = _torch.versions(run.read), tape.contents.originals(run.read)

        def work(cleanup: Cleanup) -> Any:
            off_tape(cleanup, frame.pack, unpack, tape)
            cleanup.add(setattr, tape, "roll", tape.roll)
            tape.roll = roll
            if run.script is not None:
                run.script.begin(cleanup, is_rerun=False)
            return run.function(*run.args)

        cleanup.add(tape.enforcer.after_unwatched, run.signature.name)
        result = with_cleanup(work)
        with _torch.modes_off(), _torch.function_modes_off():
            run.may_rerun = _torch.versions(run.read) == versions and not frame.has_unpacked_early
            run.may_rerun &= roll.may_rerun()
            run.read += [] if profile.uses_fsdp else roll.new_weights
            layers = []
            if run.script is not None:
                layers = list(run.script.layers.values())
                step.no_graph.update(run.script.refusals)
                if not profile.uses_fsdp:
                    run.read += [weight for each in layers for weight in each.constants]
            run.graph = Graph() if layers else None
            older = profile.outside_ids().union(storage_ids(run.read))
            run.bundle_bytes = _bytes_made(tape, frame.saved, older)
            self._judge(profile, frame, len(layers), bool(roll.new_weights))
            run.made = {
                place: each
                for place, each in enumerate(tensors_of(result))
                if is_ordinary(each)
                and (key := _torch.storage_id(each)) not in ledger.blocks
                and key not in older
            }
            frame.nodes = range(first_node, _torch.next_node_number())
            run.saved, frame.saved = None if frame.has_overflowed else frame.saved, []
            stand(tape, run, frame, profile)
        step.has_left_the_tape = True
        return result

    def _judge(self, profile: Profile, frame: Frame, graphs: int, has_new_weights: bool) -> None:
        """Decide whether the call has been like the profile's, so that its backward will be too."""
        run, saves = self.first, len(frame.tickets)
        is_alike = profile.saves.setdefault(graphs, saves) == saves
        is_alike &= profile.uses_fsdp or run.bundle_bytes <= profile.bundle_bytes
        if frame.has_overflowed:
            is_alike, graphs, run.bundle_bytes = False, 0, profile.bundle_bytes
        if has_new_weights:
            is_alike, graphs = False, 0
        if is_alike and run.may_rerun:
            run.bundle_bytes = min(run.bundle_bytes, profile.bundle_bytes)
            frame.spare_bytes = profile.bundle_bytes - run.bundle_bytes
            frame.spare_bytes += max(profile.input_bytes - run.signature.nbytes, 0)
            frame.is_sure = self.tape.contents.step.record is None
        elif graphs and run.may_rerun:
            profile.takes_graphs = False
        else:
            self.tape.profiles.forget(self._key)
            frame.is_unlike = self.tape.contents.step.has_met_a_change = True

    def survey(self, work: Callable[[], Any]) -> tuple[Any, Surveyed]:
        """Run it on the tape."""
        tape, conditions = self.tape, self.first.conditions or Conditions()
        survey = Survey(tape.contents.count, conditions, tape.profiles.has_met_fsdp)
        survey.has_a_graph = self._kind is Kind.LAYER
        surveyed = Surveyed(tape, survey, self.signature, conditions)

        def watched(cleanup: Cleanup) -> Any:
            cleanup.add(setattr, tape, "survey", tape.survey)
            tape.survey = survey
            return work()

        result = with_cleanup(watched)
        surveyed.end(tensors_of(result))
        return result, surveyed

    def _run_surveyed(self, cleanup: Cleanup) -> Any:
        tape, run, frame = self.tape, self.first, self._new_frame(cleanup)
        step = tape.contents.step

        def work(cleanup: Cleanup) -> Any:
            _torch.push_saved_tensor_hooks(cleanup.add, frame.pack_on_tape, unpack)
            return run.function(*run.args)

        result, surveyed = self.survey(partial(with_cleanup, work))
        survey = surveyed.survey
        if frame.has_unpacked_early or tape.contents.step is not step:
            survey.object_to("it takes a gradient itself")
        if survey.checkpoints:
            survey.object_to("it has another checkpoint inside it")
        if self._kind is Kind.FUNCTION and len(survey.demands) < _LEAST_OPERATORS:
            tape.profiles.brief.add(run.function.__self__)  # type: ignore[attr-defined]
            return result
        if not frame.tickets:
            return result
        with _torch.modes_off(), _torch.function_modes_off():
            tape.contents.check_those_let_go()
            profile = surveyed.profile()
            profile.saves = {0: len(frame.tickets)}
            if not self._is_worth_it(profile):
                return result
            may_object = not (profile.is_opaque or profile.uses_fsdp)
            if may_object and surveyed.escaped_bytes() > _ESCAPED_SHARE * profile.bundle_bytes:
                survey.object_to("it hands out a large tensor that is not among its results")
            if not surveyed.has_repeatable_ending():
                profile.may_chain = False
                if may_object and self._kind is Kind.CHECKPOINT:
                    survey.object_to("it ends by reading a value from outside its arguments")
            if survey.objection is not None:
                step.on_tape.setdefault(self.signature.name, survey.objection)
                return result
            run.saved, run.made = surveyed.collapse(frame.take_claims()), surveyed.made
            if known := tape.profiles.at(self._key, self.signature.lengths):
                profile.expected_bytes = known.after_bytes
            self.remember(profile)
            frame.nodes, run.bundle_bytes = surveyed.nodes, profile.bundle_bytes
            (run.read, run.witnesses), run.was_watched = surveyed.reads(), True
            run.earlier = tape.contents.originals(run.read)
            stand(tape, run, frame, profile)
            surveyed.record_the_rest()
        return result

    def _is_worth_it(self, profile: Profile) -> bool:
        if self.tape.contents.step.follows:  # the plan is one for its operators
            return False
        if self._kind is Kind.FUNCTION:
            if not (profile.is_steady and self._may_be_kept(profile)):
                return False
        elif profile.is_opaque:
            return True
        return self.tape.spares_the_host() and not self.is_too_large()


def _bytes_made(tape: Tape, saved: list[Kept | None], older: set[int]) -> int:
    """Without the allocator's rounding, which is left to the profile's spare bytes."""
    ledger, sizes = tape.ledger, {}
    tensors: list[Any] = [each.tensor for each in saved if each]
    for key, tensor in zip(storage_ids(tensors), tensors, strict=True):
        is_new = key and not (key in older or key in sizes or key in ledger.blocks)
        if is_new and (
            tensor.is_cuda == ledger.on_card if is_ordinary(tensor) else is_bundle(tensor)
        ):
            sizes[key] = tensor.untyped_storage().nbytes()
    return sum(sizes.values())
