"""DistributedDataParallel on two gloo ranks, and FSDP2 under a graph."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from checkmate_py import UnsupportedError
from tests.support import differences, mlp, recomputed, rows, run_ranks, snapshot, solve


def train(module, x):
    """Also gives, for each bucket, whether the first layer's backward was still to come."""
    ddp, early = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=0.004), []
    x = x.clone().requires_grad_()

    def reduce(group, bucket):
        early.append(x.grad is None)
        return allreduce_hook(group, bucket)

    ddp.register_comm_hook(None, reduce)
    torch.manual_seed(dist.get_rank())
    for sync in (True, False, True):
        x.grad = None
        early.clear()
        with contextlib.nullcontext() if sync else ddp.no_sync():
            ddp(x).square().mean().backward()
    return snapshot(module, ()), early


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    plain, other = (mlp(8, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.1)]) for _ in range(2))
    planned = solve(other, "60%", cache_dir=folder)
    want, _ = train(plain, rows() + rank)
    got, early = train(planned, rows() + rank)
    assert differences(want, got) == [] and recomputed(planned.plan)
    assert sum(early) >= len(early) / 2 > 2

    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(UnsupportedError, match="FSDP2"):
        solve(fully_shard(mlp(), mesh=mesh), "60%", mode="graph")
    with pytest.raises(UnsupportedError, match="FSDP2"):
        fully_shard(solve(mlp(), "60%", mode="graph"), mesh=mesh)(rows())
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_get_the_plain_models_gradients_during_backward(tmp_path):
    run_ranks("tests.runtime.test_distributed", tmp_path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank_main(int(sys.argv[2]), sys.argv[1])
