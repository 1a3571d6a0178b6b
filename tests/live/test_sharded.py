"""FSDP2 on two gloo ranks, whose batches, and so plans, differ."""

import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support import differences, mlp, peak_bytes, recomputed, rows, run_ranks, solve_auto


def network():
    return nn.Sequential(*(mlp(3, 64, lambda: [nn.Dropout(0.1)]) for _ in range(5)))


def shard(net, mesh, **options):
    for unit in (*net, net):
        fully_shard(unit, mesh=mesh, **options)
    return net


def train(net):
    optimizer, peaks = torch.optim.SGD(net.parameters(), lr=0.1), []
    x = rows(1024 - 200 * dist.get_rank(), 64)
    given = torch.ones_like(x)
    torch.manual_seed(dist.get_rank())
    for syncs in True, False, True, True:
        net.set_requires_gradient_sync(syncs)

        def step():
            y = net(x)
            y.backward(given.to(y.dtype))

        peaks.append(peak_bytes(step))
        if syncs:
            optimizer.step()
            optimizer.zero_grad()
    return {name: each.full_tensor() for name, each in net.state_dict().items()}, peaks


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    warnings.filterwarnings("error", "checkmate_py")
    mesh = init_device_mesh("cpu", (2,))
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for options in {}, mixed, {"reshard_after_forward": False}:
        want, peaks = train(shard(network(), mesh, **options))
        budget = int((0.5 + 0.15 * rank) * peaks[0])
        after = solve_auto(shard(network(), mesh, **options), budget, time_limit=0.3)
        before = shard(solve_auto(network(), budget, time_limit=0.3), mesh, **options)
        for planned in after, before:
            got, peaks = train(planned)
            assert differences(want, got, tolerance=0) == [] and max(peaks) <= budget
            assert "FSDP" in str(planned.plan) and recomputed(planned.plan)
    dist.destroy_process_group()


@pytest.mark.slow
def test_sharding_before_and_after_solve(tmp_path):
    run_ranks("tests.live.test_sharded", tmp_path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank_main(int(sys.argv[2]), sys.argv[1])
