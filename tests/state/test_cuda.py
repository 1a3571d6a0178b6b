"""Training state on the host of a card. On the stub these judge memory, traffic and races."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cuda_stub import counters
from tests.state.training import Net, weight_bytes
from tests.support import differences, solve_auto

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]

WIDTH = 2048


def begin(is_frozen, share=None, width=WIDTH):
    """A frozen model starts on the host."""
    gc.collect()
    torch.cuda.empty_cache()
    others_bytes = torch.cuda.memory_reserved()
    net = Net(is_frozen, width)
    net = net if is_frozen and share else net.cuda()
    optimizer = torch.optim.AdamW([each for each in net.parameters() if each.requires_grad])
    total = others_bytes + int((share or 0) * weight_bytes(net))
    if share:
        options = {"offload": "8GiB", "optimizer": optimizer, "device": "cuda", "time_limit": 0.3}
        net = solve_auto(net, f"{total} B total", **options)
    return net, optimizer, total


def update(net, optimizer, steps=1, width=WIDTH):
    torch.manual_seed(0)
    for _ in range(steps):
        net(torch.randn(512, width, device="cuda")).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize(("is_frozen", "share", "steps"), [(0, 1.7, 1), (0, 1.7, 2), (1, 0.6, 1)])
def test_the_total_holds_and_the_host_never_waits(is_frozen, share, steps, stub_settings):
    stub_settings.device_lags = True
    net, optimizer, total = begin(is_frozen, share)
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        before = counters.read() if counters.LOADED else None
        update(net, optimizer, steps)
        assert torch.cuda.max_memory_allocated() <= total
    if before is not None:
        counted, hosted = counters.read() - before, net.plan.solution.hosted
        activation_bytes = steps * net.plan.solution.result.host_peak
        assert not counted.synchronizations and bool(hosted.stored_bytes) != is_frozen
        assert 0 <= counted.bytes_to_host - hosted.stored_bytes <= activation_bytes
        assert counted.bytes_to_device == pytest.approx(hosted.fetched_bytes, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("is_frozen", "share"), [(False, 1.7), (True, 0.6)])
def test_the_weights_are_the_plain_runs(is_frozen, share):
    seen = []
    for each in share, None:
        net, optimizer, _ = begin(is_frozen, each)
        for _ in range(3):
            update(net, optimizer, 2)
        seen.append({name: each.cuda() for name, each in net.state_dict().items()})
    assert differences(*seen) == []


def test_a_model_that_fits_just_goes_to_the_card():
    net = Net(width=64)
    optimizer = torch.optim.AdamW(net.parameters())
    net(torch.ones(2, 64)).backward()
    optimizer.step()
    planned = solve_auto(net, "auto", offload=True, optimizer=optimizer, device="cuda")
    update(planned, optimizer, width=64)
    assert planned.plan.mode == "graph" and not planned.plan.host_peak_bytes
    assert all(each["exp_avg"].is_cuda for each in optimizer.state.values())


UNDER_THE_SANITIZER = """
import contextlib, sys, torch
import torch.cuda._sanitizer as sanitizer
from checkmate_py import _torch
from checkmate_py.offload import copies
from checkmate_py.state import homes
from tests.state.test_cuda import begin, update

net, optimizer, _ = begin(*((True, 0.6) if sys.argv[1] == "frozen" else (False, 1.7)))
for _ in range(3):
    update(net, optimizer, 2)
sanitizer.enable_cuda_sanitizer()
handler, races = sanitizer.cuda_sanitizer.dispatch.event_handler, []
check = handler._handle_kernel_launch
handler._handle_kernel_launch = lambda *launch: races.extend(check(*launch)) or []
# Copies are hidden from every mode, so the sanitizer is shown them.
move, modes = copies.Copy._move, _torch.dispatch_modes()
def shown(copy, flat):
    before, keys = _torch.dispatch_modes(), _torch.excluded_keys()
    with _torch.excluding_only(keys.remove(torch._C.DispatchKey.Python)):
        _torch.set_modes(())
        _torch.set_modes(modes)
        move(copy, flat)
        _torch.set_modes(before)
copies.Copy._move = shown
for _ in range(2):
    update(net, optimizer, 2)
print("a race" if races else "no race")
torch.cuda.synchronize()
wait_event, deaf = torch.cuda.Stream.wait_event, torch.cuda.current_stream()
torch.cuda.Stream.wait_event = lambda self, event: self == deaf or wait_event(self, event)
update(net, optimizer, 2)
print("a race" if races else "no race")
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trained", "frozen"])
def test_the_sanitizer_finds_no_race_unless_a_wait_is_left_out(kind):
    command = [sys.executable, "-c", UNDER_THE_SANITIZER, kind]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    found = [line for line in done.stdout.splitlines() if line.endswith(" race")]
    assert found == ["no race", "a race"], done.stderr
