"""Logits that are put off under FSDP2, on two gloo ranks."""

import contextlib
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.live import losses
from tests.support import differences, peak_bytes, run_ranks, within


def train_a_head(mesh, options, is_inside, limit):
    """The head is a unit of its own, or a part of the root's."""
    net, x, peaks = losses.Net(), losses.tokens(400 - 30 * dist.get_rank()), []
    for unit in (*net.blocks, *([] if is_inside else [net.head]), net):
        fully_shard(unit, mesh=mesh, **options)
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    for _ in range(3):
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(peak_bytes(lambda: losses.step(net, losses.shifted, limit, x)))
    return {name: each.grad.full_tensor() for name, each in net.named_parameters()}, peaks[-1]


def rank_main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    warnings.filterwarnings("error", "checkmate_py")
    mesh = init_device_mesh("cpu", (2,))
    mixed = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for options in {}, mixed, {"reshard_after_forward": True}:
        for is_inside in False, True:
            want, _ = train_a_head(mesh, options, is_inside, contextlib.nullcontext())
            got, peak = train_a_head(mesh, options, is_inside, limit := within(losses.BUDGET))
            assert differences(want, got, 3e-2 if options is mixed else 1e-5) == []
            assert peak <= losses.BUDGET and not limit.plan.exact
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_head_has_tiles_wherever_it_is_sharded(tmp_path):
    run_ranks("tests.live.test_sharded_head", tmp_path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank_main(int(sys.argv[2]), sys.argv[1])
