"""Offload on a card. On the stub these judge memory, waiting and the order of streams alone."""

import ctypes
import gc
import mmap
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from checkmate_py import CheckmateError, UnsupportedError
from checkmate_py.offload import copies
from checkmate_py.offload.pool import Pool
from checkmate_py.runtime import cards
from tests.cuda_stub import counters
from tests.offload.helpers import planned_like_eager, pool_of
from tests.support import mlp, rows, solve, step_peak, train_step

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]
MODES = pytest.mark.parametrize("mode", ["graph", "live"])
WIDTH, ROWS = 8192, 4096
UNIT = 4 * WIDTH * ROWS


def network():
    """Its products take longer than the link does."""
    with torch.device("cuda"):
        net = mlp(8, WIDTH, lambda: (nn.Dropout(0.1),))
    for layer in net[1:]:
        layer.requires_grad_(False)
    return net, rows(ROWS, WIDTH).cuda()


@pytest.mark.slow_but_first
@MODES
@pytest.mark.parametrize("lags", [False, True])
def test_a_step_holds_both_pools_and_never_waits(mode, lags, stub_settings):
    net, x = network()
    planned = planned_like_eager(net, x, 8 * UNIT, mode=mode, offload=5 * UNIT + 2**24)
    for _ in range(2):  # a live step plans again for this backward, and then its pool grows to suit
        step_peak(planned, x)
    gc.collect()  # an earlier test's pool waits for its copies when it goes
    stub_settings.device_lags = lags
    before, pool = counters.read(), pool_of(planned)
    assert max(step_peak(planned, x) for _ in range(2)) <= 8 * UNIT
    assert 0 < planned.plan.host_peak_bytes <= pool.size_bytes <= 5 * UNIT + 2**24
    taken = counters.read() - before
    assert taken.synchronizations == taken.pinned_bytes == pool.held_bytes == 0
    if counters.LOADED:
        assert taken.bytes_to_host == pytest.approx(4 * planned.plan.host_peak_bytes, rel=0.04)
        assert taken.bytes_to_device >= taken.bytes_to_host


UNDER_THE_SANITIZER = """
import sys
import torch
import torch.cuda._sanitizer as sanitizer
from checkmate_py import _torch, apply_regions
from checkmate_py.live import offloading
from checkmate_py.offload import copies
from tests.offload.test_cuda import UNIT, network
from tests.regions.helpers import labelled
from tests.support import mlp, rows, solve, train_step

net, x = network()
planned = solve(net, 8 * UNIT, x, mode=sys.argv[1], offload=True, exact=True)
by_hand = apply_regions(labelled(mlp(2).cuda(), offload=[[0, True, True]] * 4))
sanitizer.enable_cuda_sanitizer()
# Races are listed and not raised: in backward, the sanitizer's own callbacks can lose the error.
handler, races = sanitizer.cuda_sanitizer.dispatch.event_handler, []
check = handler._handle_kernel_launch
handler._handle_kernel_launch = lambda *launch: races.extend(check(*launch)) or []
# A live step hides its copies from every mode, so the sanitizer is shown them.
import contextlib
@contextlib.contextmanager
def modes_set_to(modes):
    before = _torch.dispatch_modes()
    _torch.set_modes(modes)
    yield
    _torch.set_modes(before)
offloading._unseen = lambda: modes_set_to([])
copies.Copy._move = modes_set_to(_torch.dispatch_modes())(copies.Copy._move)
for _ in range(3):
    train_step(planned, x)
    train_step(by_hand, rows(8).cuda())
assert planned.plan.host_peak_bytes
print("a race" if races else "no race")
wait_event = torch.cuda.Stream.wait_event
for deaf in torch.cuda.current_stream(), planned.plan.solution.pool.stream:
    torch.cuda.synchronize()
    torch.cuda.Stream.wait_event = lambda self, event: self == deaf or wait_event(self, event)
    races.clear()
    train_step(planned, x)
    print("a race" if races else "no race")
"""


@pytest.mark.slow
@MODES
def test_the_sanitizer_finds_no_race_unless_a_wait_is_left_out(mode):
    command = [sys.executable, "-c", UNDER_THE_SANITIZER, mode]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    found = [line for line in done.stdout.splitlines() if line.endswith(" race")]
    assert found == ["no race", "a race", "a race"], done.stderr


def test_an_error_in_a_live_rerun_reaches_the_caller(monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    net, x = network()
    planned = solve(net, 8 * UNIT, x, mode="live", offload=True)
    train_step(planned, x)
    loss = planned(x).square().mean()
    monkeypatch.setattr(copies, "fetch", fail)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()


def test_a_copy_that_is_dropped_is_waited_for(monkeypatch):
    waited, wait_event = [], torch.cuda.Stream.wait_event
    copy = copies.store(torch.ones(8, device="cuda"))
    monkeypatch.setattr(
        torch.cuda.Stream, "wait_event", lambda *call: waited.append(call[0]) or wait_event(*call)
    )
    del copy
    assert waited == [torch.cuda.current_stream()]


@MODES
def test_pinning_that_fails_is_a_clear_error_and_the_module_still_works(mode, monkeypatch):
    net, x = network()
    planned = solve(net, 7 * UNIT, mode=mode, offload=True, exact=True)
    with monkeypatch.context() as patch, pytest.raises(CheckmateError, match="could not pin"):
        patch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *call: 2)
        for _ in range(2):
            train_step(planned, x)
    assert step_peak(planned, x) <= 7 * UNIT and planned.plan.host_peak_bytes


@pytest.mark.skipif(not counters.LOADED, reason="only the stub counts pinned bytes")
def test_pinned_memory_goes_with_the_module():
    net, x = network()
    gc.collect()
    before = counters.read().pinned_bytes
    planned = solve(net, 7 * UNIT, x, offload=True, exact=True, costs="profile")
    train_step(planned, x)
    assert counters.read().pinned_bytes - before == planned.plan.host_peak_bytes > 0
    assert "GB/s, measured" in str(planned.plan)
    del planned
    gc.collect()
    assert counters.read().pinned_bytes == before


def test_a_pool_may_go_while_another_module_is_captured(monkeypatch):
    pools, forward = [Pool(torch.device("cuda", 0))], Mean.forward
    pools[0].grow_to(2**20)
    gone = weakref.ref(pools[0])
    drop = pools.clear
    monkeypatch.setattr(Mean, "forward", lambda self, x: drop() or forward(self, x))
    solve(nn.Sequential(mlp(), Mean()).cuda(), "1GiB", rows().cuda())
    assert gone() is None


def test_auto_trains_with_offload_on_a_card_too_small_for_eager():
    net, x = network()
    optimizer = torch.optim.SGD(net[0].parameters(), lr=0)
    gc.collect()
    torch.cuda.empty_cache()
    # A small tensor of an earlier test can keep a large segment, whose rest would be free room.
    stream = torch.cuda.current_stream().cuda_stream
    segments = (
        s for s in torch.cuda.memory_snapshot() if (s["device"], s["stream"]) == (0, stream)
    )
    gaps = [b["size"] for s in segments for b in s["blocks"] if b["state"] == "inactive"]
    filling = [x.new_empty(size, dtype=torch.uint8) for size in gaps if size >= UNIT]
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 11 * UNIT) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            net(x).sum().backward()
        planned = solve(nn.Sequential(net, Mean()), "auto", x, offload=True, optimizer=optimizer)
        for _ in range(4):
            planned(x).backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        filling.clear()
    assert planned.plan.host_peak_bytes


class Mean(nn.Module):
    def forward(self, x):
        return x.mean()


def test_a_cuda_graph_is_refused(monkeypatch):
    net, x = network()
    planned = solve(net, 7 * UNIT, x, offload=True, exact=True)
    monkeypatch.setattr(cards, "_recording_cuda_graph", lambda: True)
    with pytest.raises(UnsupportedError, match="without offload"):
        planned(x)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps pages from a child")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_drops_a_pool_keeps_what_it_has_mapped_at_that_address():
    pool = Pool(torch.device("cuda", 0))
    pool.grow_to(length := 2**22)
    address = next(pool.pieces(pool.lease(1), torch.empty(1)))[1].data_ptr()
    native = ctypes.CDLL(None).mmap
    native.restype = ctypes.c_void_p
    native.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    if not (child := os.fork()):
        try:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            own = native(address, length, mmap.PROT_READ, flags, -1, 0)
            del pool
            mapped = Path("/proc/self/maps").read_text().splitlines()
            spans = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in mapped]
            os._exit(own != address or not any(start <= own < stop for start, stop in spans))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
