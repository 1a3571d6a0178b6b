"""`budget="auto"` picks a budget at which a whole training loop runs."""

import contextlib
import copy
import gc
import pickle
import random
import re
import types
import warnings

import pytest
import torch
from torch import nn

import checkmate_py
from checkmate_py import BudgetError, CheckmateError
from checkmate_py.cli import main
from checkmate_py.costs import allocator, available, optimizer, pools
from checkmate_py.costs.table import Table
from checkmate_py.planning.room import Room
from experiments import models
from tests.support import Function, assert_like_eager, mlp, peak_bytes, recomputed, rows, solve

MIB = 2**20


def train(module, inputs, micro_batches, kind=torch.optim.AdamW):
    adam = kind(module.parameters())
    try:
        for _ in range(3):
            for _ in range(micro_batches):
                loss = module(*inputs)
                loss.backward()
            adam.step()
            adam.zero_grad()
    finally:
        module.zero_grad()


@pytest.fixture
def host_has(monkeypatch):
    return lambda size: monkeypatch.setattr(available, "on", lambda _: available.Available(size))


def summed(depth=12, width=64):
    return Function(lambda net, x: net(x).sum(), mlp(depth, width))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_on_the_cpu_the_whole_loop_stays_within_what_is_available(host_has, micro_batches):
    host_has(4 * MIB)
    module, x = summed(), rows(1024, 64)
    planned = assert_like_eager(module, (x,), budget="auto", tolerance=0)
    planned.zero_grad()
    peaks = [peak_bytes(lambda m=m: train(m, (x,), micro_batches)) for m in (planned, module)]
    assert 0.7 * 4 * MIB < peaks[0] <= 4 * MIB < peaks[1]
    for part in "4.0 MiB free on cpu", "390.0 KiB of optimizer state", "195.0 KiB of accumulated":
        assert part in str(planned.plan)


def test_state_that_is_loaded_after_solve_is_not_set_aside_again(host_has):
    host_has(4 * MIB)  # with that state in it
    module, x = summed(), rows(1024, 64)
    module(x).backward()
    (saved := torch.optim.AdamW(module.parameters())).step()
    module.zero_grad()

    def budget(loads_first):
        adam = torch.optim.AdamW(module.parameters())
        if loads_first:
            adam.load_state_dict(saved.state_dict())
        planned = solve(module, "auto", optimizer=adam)
        with torch.no_grad():
            planned(x)
        adam.load_state_dict(saved.state_dict())
        planned(x).backward()
        module.zero_grad()
        return planned.plan.budget_bytes

    assert budget(loads_first=False) == budget(loads_first=True)


def test_it_reads_the_real_host():
    plan = solve(mlp(), "auto", rows()).plan
    assert not recomputed(plan) and plan.budget_bytes > 100 * MIB


def test_new_sizes_keep_the_budget_and_a_copy_looks_again(host_has):
    host_has(4 * MIB)
    planned = solve(mlp(12, 64), "auto", rows(16, 64))
    budget = planned.plan.budget_bytes
    host_has(3 * MIB)  # as when the optimizer's state has come
    planned(rows(8, 64))
    assert planned.plan.budget_bytes == budget
    for twin in copy.deepcopy(planned), pickle.loads(pickle.dumps(planned)):
        twin(rows(16, 64))
        assert twin.plan.budget_bytes < 0.8 * budget


def test_unfreezing_makes_room_for_the_new_gradients_and_state(host_has):
    host_has(40 * MIB)
    module, x = summed(6, 512), rows(16, 512)
    module.parts[0][:-1].requires_grad_(False)
    planned = solve(module, "auto", x)
    before = planned.plan.budget_bytes
    module.requires_grad_()
    planned(x)
    assert planned.plan.budget_bytes < before - 14 * MIB


def test_only_another_modules_forward_before_the_firsts_backward_warns(host_has):
    host_has(4 * MIB)
    planned, x = solve(summed(), "auto"), rows(1024, 64)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            (loss := planned(x)).backward()
        loss = planned(x)
        (loss + planned(x)).backward()
        loss = planned(x)
    with pytest.warns(UserWarning, match="another awaits its backward"):
        (loss + solve(summed(), "auto")(x)).backward()


def test_too_little_memory_is_refused_with_the_sum(host_has):
    host_has(MIB // 2)
    with pytest.raises(BudgetError, match=r"Adam will take 390.*512.0 KiB free.*pass optimizer="):
        solve(summed(), "auto", rows(1024, 64))


@pytest.mark.parametrize(("free_kib", "is_hopeless"), [(512, True), (640, False)])
def test_a_refusals_figures_add_up(host_has, monkeypatch, free_kib, is_hopeless):
    host_has(free_kib * 1024)
    if is_hopeless:  # the gradients alone do not fit, so nothing is measured or searched
        monkeypatch.setattr(Table, "price", None)
    with pytest.raises(BudgetError) as caught:
        solve(summed(), "auto", rows(1024, 64), exact=True)
    figures = re.findall(r"([\d.]+) ([KM])iB", str(caught.value))[:4]
    step, state, total, free = (float(n) * (1024 if unit == "M" else 1) for n, unit in figures)
    assert step + state == pytest.approx(total, rel=0.05) and total > free == free_kib


@pytest.mark.parametrize("exact", [True, None])
def test_an_operator_that_cannot_fit_is_refused_with_no_search(host_has, monkeypatch, exact):
    host_has(MIB)
    module = Function(lambda net, x: net(x).cumsum(0).sort(0).values.sum(), mlp(1, 64))
    monkeypatch.setattr(Table, "price", None)
    with pytest.raises(BudgetError, match=r"needs at least .* Any plan holds the tensors of"):
        solve(module, "auto", rows(8192, 64), exact=exact)


def test_it_warns_if_only_accumulation_would_not_fit(host_has):
    module, x = summed(4, 512), rows(512, 512)
    sgd = torch.optim.SGD(module.parameters())
    host_has(int(solve(module, "min", x).plan.peak_bytes * 1.15))
    with pytest.warns(UserWarning, match="under gradient accumulation"):
        solve(module, "auto", x, optimizer=sgd)


OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "amsgrad": lambda weights: torch.optim.AdamW(weights, amsgrad=True, fused=True),
    "Adafactor": torch.optim.Adafactor,
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state_is_foreseen_and_it_is_not_stepped(name):
    module = mlp(2, 40)
    real = OPTIMIZERS[name](module.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(real, 1)
    module(rows(4, 40)).sum().backward()
    foreseen = sum(optimizer.of(real).state)
    assert not real.state and schedule.last_epoch == 0
    real.step()
    kept = (item for state in real.state.values() for item in state.items())
    assert foreseen == sum(value.nbytes for key, value in kept if key != "step")
    assert not optimizer.of(real).state


def test_what_auto_cannot_serve_is_named():
    with pytest.raises(CheckmateError, match="optimizer cannot be a type"):
        solve(mlp(), "auto", optimizer=torch.optim.Adam)
    with pytest.raises(CheckmateError, match="needs a real device"):
        solve(mlp().to("meta"), "auto", rows().to("meta"))
    with pytest.raises(CheckmateError, match="give a size here"):
        checkmate_py.mark_regions(torch.fx.symbolic_trace(mlp()), (rows(),), budget="auto")


@pytest.mark.parametrize(
    ("listing", "folder", "files"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "5:cpu:/x\n4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, listing, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(listing)
    group = tmp_path / "sys/fs/cgroup" / folder
    (group / "b").mkdir(parents=True)
    (group / "b" / files[0]).write_text("max\n")
    (group / files[0]).write_text("1000\n")
    (group / files[1]).write_text("700\n")
    (group / "memory.stat").write_text(f"anon 500\n{files[2]} 150\n")
    assert available.left_in_cgroups(tmp_path) == [450]
    (group / "memory.stat").unlink()  # as under gVisor
    assert available.left_in_cgroups(tmp_path) == [300]
    (group / files[1]).unlink()
    assert available.left_in_cgroups(tmp_path) == [1000]


def test_the_command_plans_for_a_card_that_is_not_here(capsys):
    model = ["torchvision:resnet18", "--device", "meta", "--solver", "anneal", "--time-limit", "1"]
    assert main(["plan", *model, "--input", "128x3x224x224", "--card", "4GiB"]) == 0
    assert "free on a card of 4.0 GiB" in (text := capsys.readouterr().out) and "+0.0%" not in text
    for wrong in [], ["--card", "24"], ["--card", "50%"], ["--card", "8GiB", "--budget", "1GiB"]:
        assert main(["plan", *model, "--input", "2x3x32x32", *wrong]) == 1
        assert "--card" in capsys.readouterr().err


@contextlib.contextmanager
def card_with(free_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + free_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_unet_trains_on_a_card_where_eager_runs_out(micro_batches):
    module, inputs, _ = models.build("unet", "suite", "cuda", batch=16)
    gc.collect()
    eager = peak_bytes(lambda: train(module, inputs, 1), "cuda")
    with card_with(int(0.65 * eager)):
        with pytest.raises(torch.OutOfMemoryError):
            train(module, inputs, 1)
        planned = solve(module, "auto", time_limit=0.5)
        train(planned, inputs, micro_batches)
    # Not merely the lowest peak. The exact budget depends on searches that end on the clock.
    assert planned.plan.budget_bytes > (0.4 if allocator.PREFERS_OLDER else 0.25) * eager
    assert "expandable_segments:True" in str(planned.plan)


@pytest.mark.cuda
def test_the_cache_is_emptied_only_until_the_optimizers_first_step(monkeypatch):
    planned, x, emptied = solve(summed().cuda(), "auto"), rows(1024, 64).cuda(), []
    planned(x)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(1))
    train(planned, (x,), 2)
    assert len(emptied) == 2


@pytest.mark.slow
@pytest.mark.cuda
def test_the_largest_batch_for_a_card_trains_on_it():
    def make(count):
        return torch.randn(count, 1024, 64, device="cuda")

    module = summed().cuda()
    solve(module, "1GiB")  # cuBLAS takes its workspaces
    with card_with(500 * MIB):
        quick = {"solver": "anneal", "costs": "estimate", "time_limit": 0.3}
        found = checkmate_py.max_batch_size(module, make, "auto", **quick)
        x = make(found.batch_size)
        train(solve(module, "auto", plan=found.plan), (x,), 2)
        del x
        train(module, (make(found.baseline_batch_size),), 2)
    assert found.batch_size > 2 * found.baseline_batch_size > 0


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(3))
def test_the_model_of_the_allocator_reserves_about_what_torch_does(seed):
    choose, held = random.Random(seed), []
    gc.collect()
    allocator.refresh()
    model = pools.Segments(allocator.current(), 2**40)
    with torch.cuda.stream(torch.cuda.Stream()):  # which has no cached blocks
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for _ in range(400):
            size = int(2 ** choose.uniform(10, 26))
            held.append((torch.empty(size, dtype=torch.uint8, device="cuda"), model.allocate(size)))
            if len(held) > 30:
                model.free(held.pop(choose.randrange(30))[1])
        assert model.reserved_bytes == pytest.approx(torch.cuda.memory_reserved() - before, rel=0.1)


def overflow_in_1000_mib(*moves):
    """A move is a name and the MiB to allocate under it, or the name of a block to free."""

    def play(pool, *_):
        held = {}
        for move in moves:
            if isinstance(move, str):
                pool.free(held[move])
            else:
                held[move[0]] = pool.allocate(move[1] * MIB)
        return pool.overflow_bytes

    free = available.Available(1000 * MIB)
    room = Room(
        torch.device("cuda"), "a card", free, optimizer.of_adam([]), 0, allocator.Allocator()
    )
    return room.overflow(types.SimpleNamespace(play=play)) // MIB


def test_a_plan_that_overflows_only_with_all_of_the_free_memory_is_refused():
    # With 1% less, the first segment is given back before the small block can pin it.
    moves = ("a", 496), "a", ("b", 500), ("small", 20), "b", ("c", 900)
    assert overflow_in_1000_mib(*moves) == 396


@pytest.mark.parametrize(("prefers_older", "overflows"), [(True, False), (False, True)])
def test_a_plan_may_not_rely_on_where_the_driver_puts_segments(
    monkeypatch, prefers_older, overflows
):
    monkeypatch.setattr(allocator, "PREFERS_OLDER", prefers_older)
    # Each segment has 300 MiB free when the small block comes, and it pins one of them.
    moves = ("a", 300), ("b", 400), "b", ("c", 100), "a", ("small", 20), "c", ("d", 640)
    assert bool(overflow_in_1000_mib(*moves)) == overflows


def test_expandable_segments_reserve_only_the_pages_in_use():
    pool = pools.Expandable(allocator.Allocator(expandable=True), 100 * MIB)
    first, _, last = (pool.allocate(size * MIB) for size in (50, 5, 45))
    assert (pool.reserved_bytes, pool.overflow_bytes) == (100 * MIB, 0)
    pool.free(first), pool.free(last)
    assert pool.reserved_bytes == 20 * MIB
    pool.allocate(90 * MIB)
    assert pool.overflow_bytes == 20 * MIB


def test_a_loss_outside_the_module_is_allowed_for(host_has):
    def train_outside():
        adam = torch.optim.Adam(planned.parameters())
        for _ in range(3):
            logits = planned(x)
            nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            adam.step()
            adam.zero_grad()

    host_has(12 * MIB)
    x, labels = rows(1024, 64), torch.zeros(1024, dtype=torch.long)
    planned = solve(nn.Sequential(mlp(16, 64), nn.Linear(64, 256)), "auto", x)
    assert recomputed(planned.plan) and peak_bytes(train_outside) <= 12 * MIB
