"""One rank of FSDP2 and of DDP on a card. The other ranks are a fake group, which moves no data."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support import mlp, peak_bytes, recomputed, solve, solve_auto, within

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]


@pytest.fixture(autouse=True)
def one_of_four_ranks():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


def network():
    return nn.Sequential(*(mlp(2, 512) for _ in range(8))).cuda()


def sharded(net, **options):
    for unit in (*net, net):
        fully_shard(unit, **options)
    return net


def replicated(net):
    def reduce(_, bucket):
        """A fake group's own futures hold no result."""
        dist.all_reduce(bucket.buffer())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    # With these it does not read the others' shapes or order of buckets, which nobody would send.
    ddp = nn.parallel.DistributedDataParallel(net, init_sync=False, find_unused_parameters=True)
    ddp.register_comm_hook(None, reduce)
    return ddp


def peaks(net, forward):
    """Of four steps, the first included. The third accumulates."""
    x, found = torch.randn(16384, 512, device="cuda"), []
    for accumulates in False, False, True, False:
        if not accumulates:
            net.zero_grad()
        found.append(peak_bytes(lambda: forward(x).sum().backward(), x.device))
    return found


def limited(net, budget, how):
    if how == "within":
        limit = within(budget)
        return limit, limit(lambda x: net(x))
    planned = solve_auto(net, budget, time_limit=0.5)
    return planned, planned


@pytest.mark.slow_but_first
@pytest.mark.parametrize("how", ["within", "solve"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_fsdp2_holds_the_budget_from_the_first_step(how, dtype):
    """Its first operators run on the stream that gathers weights, which is not the main one."""
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    plain, net = (sharded(network(), mp_policy=policy) for _ in range(2))
    budget = min(peaks(plain, plain)) // 2
    holder, forward = limited(net, budget, how)
    assert max(peaks(net, forward)) <= budget and recomputed(holder.plan)


@pytest.mark.parametrize("how", ["within", "graph", "live"])
def test_ddp_holds_the_budget_from_the_first_step(how):
    plain = replicated(network())
    budget = min(peaks(plain, plain)) // 2
    if how == "within":
        net = replicated(network())
        holder, forward = limited(net, budget, how)
    else:
        holder = solve(network(), budget, mode=how, time_limit=0.5)
        net = forward = replicated(holder)
    assert max(peaks(net, forward)) <= budget and recomputed(holder.plan)
