"""Each operator runs under the global settings that eager would have given it."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from checkmate_py.ir import switches
from tests.support import Function, mlp, recomputed, rows, solve

pytestmark = [pytest.mark.each_device, pytest.mark.usefixtures("brief_annealing")]
backends = torch.backends

CHANGES = {
    "cudnn.allow_tf32": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "matmul.allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "fp32_precision": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "every fp32_precision": lambda: setattr(backends, "fp32_precision", "tf32"),
    "reduction": lambda: setattr(
        backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False
    ),
    "mkldnn": lambda: setattr(backends.mkldnn, "enabled", False),
}


@pytest.fixture(autouse=True)
def switches_put_back():
    before = switches.read()
    with switches.set_to(None):
        yield
    assert switches.read() == before


class Spy(TorchDispatchMode):
    """The switches under which each of forward's products runs, by the width of its input."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.addmm.default:
            self.seen.add((args[1].shape[1], switches.read()))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def changed(name):
    with switches.set_to(None):
        CHANGES[name]()
        yield


def seen_in(step):
    with switches.set_to(None), Spy() as spy:
        step()
        return spy.seen, switches.read()


def parts():
    return nn.Sequential(mlp(5), nn.Linear(32, 48)), mlp(5, 48)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("restores", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_inside_forward_is_made_in_each_step(name, restores):
    def forward(before, after, x):
        h = before(x)
        with switches.set_to(None) if restores else contextlib.nullcontext():
            CHANGES[name]()
            return after(h).sum()

    module, x, before = Function(forward, *parts()), rows(), switches.read()
    planned = solve(module, "min", x)
    assert switches.read() == before
    assert any("addmm" in node.name for node in recomputed(planned.plan))
    want = seen_in(lambda: module(x).backward())
    assert len({values for _, values in want[0]}) == 2
    assert seen_in(lambda: planned(x).backward()) == want


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_round_forward_is_guarded_and_holds_for_its_reruns(name):
    def step(module):
        with changed(name):
            loss = module(x).sum()
        loss.backward()

    module, x = nn.Sequential(*parts()), rows()
    planned = solve(module, "min", x)
    first = planned.plan
    with changed(name):
        planned(x)
    assert planned.plan is not first
    assert seen_in(lambda: step(planned)) == seen_in(lambda: step(module))
