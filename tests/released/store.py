"""Write what users keep on disk, with the checkmate_py that is installed.

Run it once for each release, at that release's commit: python -m tests.released.store FOLDER
"""

import sys
from pathlib import Path

import torch

import checkmate_py
from tests.released.models import BUDGET, KINDS, OPTIONS, batch, network
from tests.support import train_step


def with_regions():
    gm = torch.fx.symbolic_trace(network())
    layers = gm.graph.find_nodes(op="call_module")
    for index, node in enumerate(layers[:16]):
        node.meta["activation_checkpoint"] = [index // 8, index // 4]
    for node in layers[16:20]:
        node.meta["activation_offload"] = [0, True, True]
    with gm.graph.inserting_after(layers[-3]):
        gm.graph.call_function(checkmate_py.mark_checkpoint, (layers[-3],))
    with gm.graph.inserting_after(layers[16]):
        gm.graph.call_method("mul_", (layers[16], 1.0))
    return checkmate_py.apply_regions(gm)


def store_others(folder):
    limit = checkmate_py.within(BUDGET, **OPTIONS)
    with limit:
        loss = network()(batch()).sum()
    loss.backward()
    torch.save(limit, folder / "limit.pt")
    planned = checkmate_py.solve(network(), BUDGET, **OPTIONS)
    planned.forward = torch.relu
    torch.save((planned, planned.forward), folder / "assigned.pt")


def store(folder):
    store_others(folder)
    example = {"example_inputs": (batch(),), **OPTIONS}
    planned = checkmate_py.solve(network(), BUDGET, **example)
    planned.plan.save(folder / "plan.json")
    torch.save(planned, folder / "planned.pt")
    waiting = checkmate_py.solve(network(), BUDGET, plan=planned.plan, **OPTIONS)
    torch.save(waiting, folder / "unused-plan.pt")
    checkmate_py.solve(network(), BUDGET, cache_dir=folder / "cache", **example)
    torch.save(with_regions(), folder / "regions.pt")
    for kind, (make, budget, options) in KINDS.items():
        for cache in folder / "cache", None:  # a pickle would hold the folder's path
            planned = checkmate_py.solve(make(), budget, cache_dir=cache, **options, **OPTIONS)
            train_step(planned, batch())
        planned.zero_grad()
        planned.plan.save(folder / f"{kind}.json")
        torch.save(planned, folder / f"{kind}.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
