"""Run the CUDA tests on the stub, where pytest has had to skip them for want of a card."""

import os
import sys

import torch

from tests.cuda_stub import run

if __name__ == "__main__":
    if reason := run.obstacle():
        where = "ran on the card" if torch.cuda.is_available() else "DID NOT RUN"
        print(f"The CUDA tests {where}. None ran on the stub: {reason}.")
    else:
        chosen = "stub" if torch.cuda.is_available() else "cuda or stub"
        command = [sys.executable, "-m", "pytest", "-q", "-m", chosen, *sys.argv[1:]]
        os.execve(sys.executable, command, run.environment(devices=2))
