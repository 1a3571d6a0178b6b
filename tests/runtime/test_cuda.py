"""What only CUDA shows. On the stub these judge memory, calls and the generator's offset alone."""

import copy
import gc
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from checkmate_py import UnsupportedError
from checkmate_py.costs import allocator, measure, threads
from checkmate_py.costs.kernel import Kernel
from tests.cuda_stub import counters
from tests.support import (
    Function,
    assert_like_eager,
    cublas_workspace,
    mlp,
    peak_bytes,
    recomputed,
    solve,
    step_peak,
    train_step,
)

pytestmark = pytest.mark.cuda
MIB = 2**20


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def summed(body):
    return Function(lambda body, x: body(x).sum(), body).cuda()


def first_peak(planned, x):
    planned.zero_grad()
    return peak_bytes(lambda: planned(x).backward(), x.device)


def convolutions(width=16):
    blocks = ((nn.Conv2d(width, width, 3, padding=i % 2), nn.GELU()) for i in range(8))
    return summed(nn.Sequential(*(layer for block in blocks for layer in block)))


def test_grouped_queries_in_half_precision():
    def attend(project, q, kv):
        return F.scaled_dot_product_attention(project(q), kv, kv, enable_gqa=True).sum()

    inputs = randn(2, 8, 512, 64).bfloat16(), randn(2, 2, 512, 64).bfloat16()
    module = Function(attend, nn.Linear(64, 64)).cuda().bfloat16()
    planned = assert_like_eager(module, inputs, budget="200%", tolerance=1e-2)
    assert step_peak(planned, *inputs) <= planned.plan.peak_bytes


@pytest.mark.parametrize("stored", [False, True])
def test_cudnn_tries_its_algorithms_while_planning(stub_settings, stored):
    stub_settings.cudnn_workspace_bytes = 4 * MIB
    stub_settings.cudnn_trial_workspace_bytes = 1000 * MIB
    module, x = convolutions(), randn(250 + stored, 16, 32, 32)

    def first_step(plan=None):
        planned = solve(module, "60%", x, plan=plan)
        return planned.plan, first_peak(planned, x)

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        plan, peak = first_step()
        if stored:  # a new thread has no algorithms yet, like a new process
            with ThreadPoolExecutor(1) as elsewhere:
                plan, peak = elsewhere.submit(first_step, plan).result()
    assert any("convolution" in node.name for node in recomputed(plan))
    assert peak <= plan.budget_bytes


def test_planning_reads_a_frozen_head_without_copying_it():
    head = nn.Linear(1024, 65536, bias=False, device="cuda").requires_grad_(False)
    module, x = summed(nn.Sequential(mlp(2, 1024), head)), randn(64, 1024)
    solve(summed(mlp()), "1GiB")  # cuBLAS takes its workspaces
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    solve(module, "1GiB", x, costs="profile")
    assert torch.cuda.memory_reserved() - before < head.weight.nbytes / 2


def test_a_failed_kernel_is_not_tried_again(monkeypatch):
    runs = []

    def fail(op, args, kwargs):
        runs.append(op)
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(measure, "_run", fail)
    with pytest.raises(UnsupportedError, match="restart the process"):
        measure.measure(Kernel.of(torch.ops.aten.neg.default, (randn(3, 7, 11).long(),), {}))
    assert len(runs) == 1


@pytest.fixture
def settings(request):
    gc.collect()  # or earlier tests' tensors would be freed in the middle
    torch._C._accelerator_setAllocatorSettings(request.param)
    torch.cuda.empty_cache()
    yield request.param
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch.cuda.empty_cache()
    allocator.refresh()


SETTINGS = [
    "expandable_segments:False",
    "expandable_segments:True",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[16:2,>:8]",
    "max_split_size_mb:32",
    "max_split_size_mb:24,max_non_split_rounding_mb:64",
]


@pytest.mark.parametrize("settings", SETTINGS, indirect=True)
def test_no_block_is_larger_than_we_count_whatever_came_before(settings):
    allocator.refresh()
    rules, held, slack = allocator.current(), [], []
    choose = torch.Generator().manual_seed(0)
    for exponent in torch.empty(600).uniform_(6, 26.5, generator=choose).tolist():
        before, size = torch.cuda.memory_allocated(), int(2**exponent)
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        block = torch.cuda.memory_allocated() - before
        assert rules.rounded(size) <= block <= rules.most(size)
        slack.append(block - rules.rounded(size))
        if len(held) > 40:
            del held[size % 40]
    # So the allowance could not be much smaller.
    assert rules.expandable or max(slack) > 0.7 * MIB


@pytest.mark.parametrize("settings", SETTINGS[1:], indirect=True)
def test_the_budget_holds_under_each_setting_of_the_allocator(settings, stub_settings):
    stub_settings.cudnn_workspace_bytes = 40 * MIB
    x = randn(200, 24, 64, 64)
    planned = solve(convolutions(24), "70%", x)
    assert max(first_peak(planned, x) for _ in range(3)) <= planned.plan.peak_bytes


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@pytest.mark.slow
def test_the_drivers_own_allocator_is_refused_by_name():
    code = "import torch, checkmate_py; checkmate_py.solve(torch.nn.Linear(2, 2).cuda(), '1GiB')"
    done = python(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "UnsupportedError" in done.stderr and "cudaMallocAsync" in done.stderr


@pytest.mark.slow
def test_a_process_may_exit_while_autograds_thread_still_holds_a_step():
    code = """
import time, torch, checkmate_py
class Slow:
    def __call__(self): pass
    def __del__(self, sleep=time.sleep): sleep(0.5); print("released", flush=True)
planned = checkmate_py.solve(torch.nn.Linear(8, 8).cuda(), "1GiB", costs="estimate")
loss = planned(torch.ones(4, 8, device="cuda")).sum()
loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(Slow()))
loss.backward()
"""
    done = python(code)
    assert (done.returncode, done.stdout) == (0, "released\n"), done.stderr


RNNS = {
    "lstm": lambda: nn.LSTM(32, 48, 2, dropout=0.2),
    "projected": lambda: nn.LSTM(32, 48, 2, proj_size=16, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(32, 48, 3, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(32, 48, nonlinearity="relu"),
    "frozen": lambda: nn.GRU(32, 48).requires_grad_(False),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", RNNS)
def test_recurrent_layers_run_on_cudnn(name, autocast):
    def forward(net, rnn, x):
        rnn.flatten_parameters()
        return rnn(net(x))

    def use(module, x):
        found = []
        for length in 64, 63, 62:
            torch.manual_seed(length)  # planning has cuDNN seed its dropout anew
            with torch.autocast("cuda", enabled=autocast):
                found.append(module(x[:length]))
            found[-1][0].float().sin().sum().backward()  # and nothing for the last state
        return found

    module, x = Function(forward, mlp(4), RNNS[name]()).cuda(), randn(64, 64, 32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # a deep copy scatters them
        planned = assert_like_eager(module, (x,), use, "1GiB", tolerance=1e-3)
    assert any("cudnn_rnn" in node.name for node in planned.plan.graph_module.graph.nodes)
    assert step_peak(planned, x) <= planned.plan.peak_bytes


def on_a_new_stream(work):
    """Torch hands out 32 streams of each priority in turn, and other tests use up the default."""
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        return work()


def test_a_first_step_on_another_stream_leaves_room_for_cublas():
    x = randn(65536, 64)
    planned = solve(summed(mlp(16, 64)), "60%", x)
    with warnings.catch_warnings(action="error"):
        assert on_a_new_stream(lambda: first_peak(planned, x)) <= planned.plan.budget_bytes


def test_a_new_stream_with_no_room_to_spare_warns_only_if_cublas_keeps_its_workspace():
    x = randn(512, 64)
    planned = solve(summed(mlp(8, 64)), solve(summed(mlp(8, 64)), "min", x).plan.peak_bytes, x)
    if threads.call_workspace_bytes(x.device):
        with warnings.catch_warnings(action="error"):
            assert on_a_new_stream(lambda: first_peak(planned, x)) <= planned.plan.budget_bytes
    else:
        with pytest.warns(UserWarning, match="cuBLAS"):
            on_a_new_stream(lambda: first_peak(planned, x))


@pytest.mark.slow
@pytest.mark.parametrize("keeps", ["0", "1"])
def test_cublas_is_counted_once_whether_or_not_torch_keeps_its_workspace(keeps):
    code = """
from tests.runtime.test_cuda import *
x = randn(65536, 64)
scratch = threads.call_workspace_bytes(x.device)
kept = torch.cuda.memory_allocated() - x.nbytes
assert sorted([scratch, kept]) == [0, 32 * MIB], (scratch, kept)
planned = solve(summed(mlp(16, 64)), "60%", x)
assert 0.9 * planned.plan.peak_bytes <= first_peak(planned, x) <= planned.plan.peak_bytes
assert on_a_new_stream(lambda: first_peak(planned, x)) <= planned.plan.budget_bytes
"""
    done = python(code, TORCH_CUBLAS_WORKSPACE_CACHE=keeps, CUBLAS_WORKSPACE_CONFIG=":4096:8")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("mode", ["graph", "live"])
def test_a_new_size_of_cublas_workspace_is_planned_for(mode):
    x = randn(65536, 64)
    planned = solve(summed(mlp(16, 64)), 320 * MIB, mode=mode)
    for size in 0, 96 * MIB:
        with cublas_workspace(size):
            assert max(first_peak(planned, x) for _ in range(3)) <= 320 * MIB


def record_a_graph(planned, x):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        planned(x).backward()
    graph.replay()


def test_a_cuda_graph_holds_a_plan_that_draws_nothing():
    x, plain = randn(2**18, 32), summed(mlp())
    planned = solve(copy.deepcopy(plain), "70%", x)
    record_a_graph(planned, x)
    plain(x).backward()
    for got, want in zip(planned.parameters(), plain.parameters(), strict=True):
        assert got.grad is not None and (counters.LOADED or torch.allclose(got.grad, want.grad))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("is_planned", "cause"), [(True, "replay dropout"), (False, "cannot plan")]
)
def test_a_cuda_graph_is_otherwise_refused_by_name(is_planned, cause):
    x = randn(4096, 32)
    module = summed(mlp(extra=lambda: [nn.Dropout()]))
    planned = solve(module, "min", *[x] * is_planned)
    with pytest.raises(UnsupportedError, match=f"CUDA graph.*{cause}|{cause}.*CUDA graph"):
        record_a_graph(planned, x)


def test_make_graphed_callables_records_the_plan():
    x = randn(4096, 32)
    graphed = torch.cuda.make_graphed_callables(solve(summed(mlp()), "1GiB", x), (x,))
    graphed(x).backward()
    assert all(weight.grad is not None for weight in graphed.parameters())


def test_a_model_on_two_cards_keeps_their_sum_within_the_budget():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    parts = mlp(6, 64).cuda(0), mlp(6, 64, lambda: [nn.Dropout()]).cuda(1)
    module, x = Function(lambda a, b, x: b(a(x).cuda(1)).sum(), *parts), randn(65536, 64)
    planned = assert_like_eager(module, (x,), budget="60%")
    for card in 0, 1:
        planned.zero_grad()
        assert peak_bytes(lambda: planned(x).backward(), card) <= planned.plan.budget_bytes
    with pytest.raises(UnsupportedError, match="several devices"):
        on_a_new_stream(lambda: planned(x))
    with pytest.raises(UnsupportedError, match="several devices"):
        solve(module, "auto", x)


def test_a_rerun_never_moves_the_shared_generator():
    offsets = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            offsets.add(torch.cuda.default_generators[0].get_offset())
            return op(*args, **kwargs or {})

    x = randn(4096, 32)
    planned = solve(summed(mlp(extra=lambda: [nn.Dropout()])), "min", x)
    loss = planned(x)
    with Spy():
        loss.backward()
    assert any("dropout" in node.name for node in recomputed(planned.plan)) and len(offsets) == 1


def test_an_idle_thread_costs_no_second_draw_after_the_first_step():
    if not counters.LOADED:
        pytest.skip("only the stub counts launches")

    def launches():
        before = counters.read()
        train_step(planned, x)
        return (counters.read() - before).launches

    x, done = randn(4000, 32), threading.Event()
    planned = solve(summed(mlp(extra=lambda: [nn.Dropout()])), "min", x)
    launches()
    alone = launches()
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(done.wait)
        counts = [launches() for _ in range(2)]
        done.set()
    assert counts[1] == alone


@pytest.mark.slow_but_first
@pytest.mark.filterwarnings("ignore:checkmate_py. backward brought")
@pytest.mark.parametrize("output", [0, 1])
def test_attention_with_dropout_is_rerun_only_if_nothing_else_fits(output):
    def forward(layers, x):
        for layer in layers:
            x = F.scaled_dot_product_attention(layer(x), x, x, dropout_p=0.25)
        return {"loss": x.float().sum(), "other": x.float().mean()}

    def use(module, x):
        for _ in range(2):
            list(module(x).values())[output].backward()

    module, x = Function(forward, mlp(16, 64)).cuda().half(), randn(32, 8, 512, 64).half()
    lowest = solve(module, "min", x).plan
    assert not any("attention" in node.name for node in recomputed(lowest))
    done = threading.Event()
    with ThreadPoolExecutor(1) as elsewhere, pytest.warns(UserWarning, match="rewinds"):
        elsewhere.submit(done.wait)
        try:
            planned = assert_like_eager(module, (x,), use, int(0.8 * lowest.peak_bytes), 2e-2)
            if not output:  # the step that a new module expects
                assert solve(module, planned.plan.budget_bytes, x, plan=planned.plan).plan
        finally:
            done.set()
    planned.zero_grad()
    assert peak_bytes(lambda: use(planned, x), "cuda") <= planned.plan.budget_bytes


def test_a_new_stream_is_warmed_up_whichever_attention_is_allowed():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert on_a_new_stream(lambda: solve(summed(mlp()), "1GiB", randn(8, 32))).plan
        assert not torch.backends.cuda.math_sdp_enabled()


def test_the_order_of_attention_back_ends_is_guarded():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    module = Function(lambda net, x: F.scaled_dot_product_attention(net(x), x, x).sum(), mlp(1, 64))
    planned, x = solve(module.cuda().half(), "1GiB"), randn(2, 4, 128, 64, dtype=torch.half)
    order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    for first, name in (order, "efficient"), (order[::-1], "flash"):
        with sdpa_kernel(first, set_priority=True):
            planned(x)
        assert any(name in node.name for node in planned.plan.graph_module.graph.nodes)
