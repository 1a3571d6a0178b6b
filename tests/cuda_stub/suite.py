"""Run the CUDA tests on the stub, where pytest has had to skip them for want of a card."""

import os
import sys

import torch

from tests.cuda_stub import run

if __name__ == "__main__":
    if torch.cuda.is_available():
        print("This machine has a card, so the CUDA tests ran on that and not on the stub.")
    elif reason := run.obstacle():
        print(f"The CUDA tests did NOT run: there is no card, and {reason}.")
    else:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *sys.argv[1:]]
        os.execve(sys.executable, command, run.environment(devices=2))
