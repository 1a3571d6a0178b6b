"""Notice a forward that seeds or rewinds one of torch's generators.

Fake operators draw nothing, so each generator is given a seed of ours, and a new one after each
draw. Any other seed that turns up was set by forward, which a plan would not repeat. The
seeds differ for each capture, so that another thread that draws meanwhile gets no numbers twice.
"""

import itertools
import secrets

import torch

from .. import _torch


class Randomness:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[torch.Generator, torch.Generator]] = {}
        self._seeds = itertools.count(secrets.randbits(62))
        self._seed = next(self._seeds)

    def watch(self, generator: torch.Generator) -> None:
        if _torch.generator_id(generator) not in self._watched:
            self._watched[_torch.generator_id(generator)] = generator, generator.clone_state()
            generator.manual_seed(self._seed)

    def fault(self) -> str | None:
        if all(each.initial_seed() == self._seed for each, _ in self._watched.values()):
            return None
        return "forward seeds or rewinds a random generator"

    def on_draw(self, given: torch.Generator | None) -> str | None:
        if given is not None and _torch.generator_id(given) not in self._watched:
            return "forward draws from a generator that is neither an attribute nor an argument"
        fault, self._seed = self.fault(), next(self._seeds)
        for generator, _ in self._watched.values():
            generator.manual_seed(self._seed)
        return fault

    def restore(self) -> None:
        while self._watched:
            generator, before = self._watched.popitem()[1]
            generator.set_state(before.get_state())
