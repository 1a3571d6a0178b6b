"""Plan ResNet-50 at half its peak and train it beside eager, on random images."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import checkmate_py

from . import measuring, models
from .measuring import MIB

STEPS = 3


def train(module: nn.Module, inputs: tuple[Tensor, ...]) -> list[float]:
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.001), []
    for _ in range(STEPS):
        losses.append(measuring.train_step(module, inputs).item())
        optimizer.step()
    return losses


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    eager, inputs, _ = models.build("resnet50", "gpu" if device == "cuda" else "suite", device)
    print(f"Planning ResNet-50 for {len(inputs[0])} images on the {device.upper()} ...\n")
    planned: Any = checkmate_py.solve(copy.deepcopy(eager), "50%", example_inputs=inputs)
    print(planned.plan, end="\n\n")

    modules = {"eager": eager, "planned": planned}
    losses = {name: train(module, inputs) for name, module in modules.items()}
    steps = {name: partial(measuring.train_step, each, inputs) for name, each in modules.items()}
    seconds = measuring.best_seconds(steps, rounds=3, device=device)
    print(f"{'':8}{'measured peak':>14}{'step time':>12}   losses")
    for name, module in modules.items():
        peak = measuring.step_peak_bytes(module, inputs, warm_up=False) / MIB
        shown = "  ".join(f"{loss:.6f}" for loss in losses[name])
        print(f"{name:8}{peak:10.1f} MiB{seconds[name] * 1000:9.0f} ms   {shown}")


if __name__ == "__main__":
    main()
