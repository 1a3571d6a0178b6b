"""Python state that forward reaches by a way other than a module's own attributes."""

import dataclasses
import functools
import types

import pytest
import torch
from torch import nn

from checkmate_py import UnsupportedError
from checkmate_py.runtime.planned import runner_of
from checkmate_py.tracing.code import is_users
from tests.support import assert_like_eager, mlp, rows, solve, train_step

pytestmark = pytest.mark.usefixtures("brief_annealing")


class Settings:
    gain = 1.0

    @property
    def doubled(self):
        return 2 * self.gain


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


GAIN = 1.0
SETTINGS = Settings()
SLOTTED = Slotted()
config = types.ModuleType("config")
config.gain = 1.0


class Base(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * GAIN * type(self).factor


class Reads(Base):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return super().forward(self.body(x)) * SETTINGS.doubled * SLOTTED.gain * config.gain


CHANGES = {
    "a global of the base class": lambda patch, net: patch.setitem(globals(), "GAIN", 3.0),
    "a class attribute": lambda patch, net: patch.setattr(Base, "factor", 3.0),
    "a class behind a property": lambda patch, net: patch.setattr(Settings, "gain", 3.0),
    "a slot": lambda patch, net: patch.setattr(SLOTTED, "gain", 3.0),
    "an imported module": lambda patch, net: patch.setattr(config, "gain", 3.0),
    "a layer's class": lambda patch, net: setattr(net.body[1][1], "__class__", nn.Tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_change_is_honoured(change):
    def use(module, x):
        before = train_step(module, x)
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[change](patch, module)
            after = train_step(module, x)
        assert not torch.equal(before, after)
        return before, after

    assert_like_eager(Reads(), (rows(),), use)


@functools.lru_cache
def positions(count):
    return torch.arange(count).float().cos()


class Cached(nn.Linear):
    table = {}  # noqa: RUF012

    def __init__(self):
        super().__init__(32, 32)
        self.longest, self.rope, self.note = 0, None, None

    def forward(self, x):
        if "ones" not in Cached.table:
            Cached.table["ones"] = torch.ones(32)
        if x.shape[0] > self.longest:
            self.longest, self.rope = x.shape[0], torch.arange(x.shape[0]).sin()[:, None]
        self.note = None
        return super().forward(x + positions(32) + Cached.table["ones"] + self.rope[: x.shape[0]])


@pytest.mark.filterwarnings("ignore:checkmate_py has planned")
def test_caches_hold_real_tensors():
    def use(module):
        positions.cache_clear()
        Cached.table.clear()
        seen = []
        for count in (16, 8, 40, 12, 12):
            module.note = "stale"
            seen += [train_step(module, rows(count)), module.note]
        assert {type(positions(32)), type(Cached.table["ones"]), type(module.rope)} == {
            torch.Tensor
        }
        return seen

    assert_like_eager(Cached(), (), use, "1GiB")


def test_a_recurrent_state_needs_no_new_capture():
    class Stateful(nn.LSTM):
        state = None

        def forward(self, x):
            output, state = super().forward(x, self.state)
            self.state = tuple(each.detach() for each in state)
            return output

    def use(module, x):
        return [train_step(module, x) for _ in range(5)]

    planned = assert_like_eager(Stateful(32, 32), (rows(8)[:, None],), use, "1GiB")
    assert len(runner_of(planned).graphs._entries) == 2


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_keeps_its_dropout_at_new_sizes(kind):
    def use(module):
        return [train_step(module, torch.randn(4, batch, 8)) for batch in (6, 5, 3)]

    assert_like_eager(kind(8, 8, num_layers=2, dropout=0.5), (), use, "1GiB")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.owner.strength * gradient, None


class Adversary(nn.Linear):
    strength = 1.0

    def forward(self, x):
        return Reverse.apply(super().forward(x), self)


def test_an_attribute_that_backward_reads_is_honoured_or_refused():
    def use(module, x):
        train_step(module, x)
        module.strength = 0.5
        train_step(module, x)

    planned = assert_like_eager(Adversary(32, 32), (rows(),), use, "1GiB")
    output = planned(rows())
    planned.strength = 0.1
    with pytest.raises(UnsupportedError, match="strength"):
        output.sum().backward()


def test_a_refusal_inside_torchs_own_layer_names_its_switch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 1)
    with pytest.raises(UnsupportedError, match="is_causal"):
        solve(encoder, "90%", torch.randn(2, 8, 32), torch.zeros(8, 8))


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_package_in_any_environment_is_not_the_users_code(folder):
    assert not is_users(compile("", f"/elsewhere/{folder}/library/layers.py", "exec"))
    assert is_users(compile("", "/elsewhere/project/layers.py", "exec"))
