"""Follow a backward through the stretches of its graph that blocks have made, and measure those."""

import bisect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import _torch
from .enforcer import Mark
from .keys import is_ordinary
from .profiles import Profile
from .tape import Tape


class Opened(NamedTuple):
    """What a step held as a stretch first asked for a saved tensor: all that could not be dropped,
    and all that was none of the tape's values."""

    floor_bytes: int
    loose_bytes: int


class Stretch:
    """The autograd nodes of one call. This class only measures their backward, for the profile.

    Attributes:
        nodes: Their numbers. For a block, `before` has the nodes that they lead to.
        is_sure: Their backward is known to fit what `profile` says, and so need not be watched.
    """

    is_block = False
    profile: Profile

    def __init__(self, tape: Tape) -> None:
        self.tape, self.nodes, self.before, self.is_sure = tape, range(0), list[Any](), False
        self.start: Mark | None = None
        self.opened: Opened | None = None
        self._gradients: dict[int, tuple[int, int]] = {}

    def arrive(self) -> None:
        """A backward has come to its first node."""
        if self.profile.after_bytes is None and not self.tape.contents.step.follows:
            self.begin_measuring()
            self.opened = Opened(self.tape.enforcer.undroppable_bytes(), 0)

    def leave(self) -> None:
        """That backward has gone on to a node that is not its own."""
        if (opened := self.opened) and (after_bytes := self.end_measuring()) is not None:
            self.learn(after_bytes, opened.floor_bytes)

    def begin_measuring(self) -> None:
        self.start, self.opened = self.tape.enforcer.mark(), None
        self._gradients = self._gradient_versions()

    def end_measuring(self) -> int | None:
        """Gradients that were added to earlier ones would be new in another step."""
        start, self.start = self.start, None
        if start is None:
            return None
        now = self._gradient_versions()
        added = sum(then[0] for key, then in self._gradients.items() if now.get(key) != then)
        return self.tape.enforcer.rise_since(start) + added

    def learn(self, after_bytes: int, floor_bytes: int) -> None:
        profile, most_bytes = self.profile, self.tape.enforcer.ceiling.most_bytes
        whole_bytes = max(profile.demand.total_bytes, profile.bundle_bytes + after_bytes)
        profile.needed_bytes = floor_bytes + profile.input_bytes + whole_bytes
        profile.fits, profile.after_bytes = profile.needed_bytes <= most_bytes, after_bytes
        if not (self.is_block or self.tape.spares_the_host()):
            earlier = (e for e in self.tape.frames if e.nodes.stop <= self.nodes.start)
            input_bytes = sum(each.profile.input_bytes for each in earlier)
            profile.is_tight = profile.needed_bytes + input_bytes > most_bytes

    def _gradient_versions(self) -> dict[int, tuple[int, int]]:
        with _torch.function_modes_off():
            weights = self.profile.living_weights()
            held = ((each, each.grad) for each in weights if each.is_leaf)
            here = ((w, grad) for w, grad in held if grad is not None and is_ordinary(grad))
            return {id(w): (w.nbytes, _torch.version(grad)) for w, grad in here}


class _Track:
    """Stretches that do not overlap, and the one that a backward is in."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        ordered = sorted(stretches, key=lambda each: each.nodes.start)
        self.starts = [each.nodes.start for each in ordered]
        self._stretches = list(map(weakref.ref, ordered))
        self.current: Stretch | None = None

    def at(self, number: int) -> Stretch | None:
        place = bisect.bisect_right(self.starts, number)
        found = self._stretches[place - 1]() if place else None
        return found if found is not None and number in found.nodes else None

    def leave(self) -> None:
        stretch, self.current = self.current, None
        if stretch is not None:
            stretch.leave()


class Passage:
    """Follows one backward through a tape's stretches. Call it as each node begins its work.

    A stretch that is only measured may have blocks inside it.
    """

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        listed = list(stretches)
        self._blocks = _Track(each for each in listed if each.is_block)
        self._outer = _Track(each for each in listed if not each.is_block)
        self.has_stretches = bool(listed)
        self._number: int | None = None

    def nodes_behind(
        self, roots: Iterable[Any], skips: Callable[[Stretch], bool]
    ) -> tuple[list[Any], list[Any]]:
        """The nodes of an autograd graph, but for those of the blocks that it `skips`. Of those it
        gives the ones by which a backward comes in."""
        found = list(dict.fromkeys(each for each in roots if each is not None))
        seen, nodes, entries = {None, *found}, [], []
        for node in found:
            block = self._blocks.at(_torch.node_number(node)) if self._blocks.starts else None
            if block is not None and skips(block):
                entries.append(node)
                following = block.before
            else:
                nodes.append(node)
                following = [each for each, _ in node.next_functions]
            for each in following:
                if each not in seen:
                    seen.add(each)
                    found.append(each)
        return nodes, entries

    def passes_through(self, nodes: Iterable[Any]) -> bool:
        """Whether one of these belongs to a layer that is being measured."""
        return any(self._outer.at(_torch.node_number(each)) for each in nodes)

    def __call__(self, *_: Any) -> None:
        node = _torch.running_node()
        if node is None or (number := _torch.node_number(node)) == self._number:
            return
        if hasattr(node, "variable"):
            return
        self._number = number
        moves = [(track, track.at(number)) for track in (self._blocks, self._outer)]
        moves = [(track, stretch) for track, stretch in moves if stretch is not track.current]
        for track, _stretch in moves:
            track.leave()
        for track, stretch in reversed(moves):
            track.current = stretch
            if stretch is not None:
                stretch.arrive()

    def end(self) -> None:
        self._blocks.leave()
        self._outer.leave()
