"""Label graphs, and compare what they then do with eager."""

import copy
from collections import Counter

import torch
from torch.fx import symbolic_trace

from checkmate_py import apply_regions
from tests.support import differences, snapshot, train_step

CHECKPOINT, OFFLOAD = "activation_checkpoint", "activation_offload"


def calls(gm):
    return [node for node in gm.graph.nodes if node.op.startswith("call_")]


def labelled(module, regions=(), offload=()):
    """`module` as a graph whose computing nodes have these labels, in order."""
    gm = module if isinstance(module, torch.fx.GraphModule) else symbolic_trace(module)
    for key, labels in ((CHECKPOINT, regions), (OFFLOAD, offload)):
        assert len(labels) <= len(calls(gm))
        for node, label in zip(calls(gm), labels, strict=False):
            node.meta[key] = label
    return gm


def seen_after(module, args, use=train_step):
    args = copy.deepcopy(args)
    torch.manual_seed(1)
    return snapshot(module, use(module, *args), args)


def assert_applies_like_eager(gm, args, use=train_step, finish=lambda applied: applied):
    want = seen_after(copy.deepcopy(gm), args, use)
    applied = finish(apply_regions(copy.deepcopy(gm)))
    assert differences(want, seen_after(applied, args, use), tolerance=0) == []
    return applied


def count_runs(module):
    """A counter, by name, of the calls of each child from now on."""
    runs = Counter()
    for name, child in module.named_children():
        child.register_forward_hook(lambda *_, name=name: runs.update([name]))
    return runs
