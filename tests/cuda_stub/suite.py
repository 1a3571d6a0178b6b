"""Run the CUDA tests on this machine's card or, if it has none, on the stub.

python -m tests.cuda_stub.suite [--workers N] [-m MARKERS] [PYTEST'S ARGUMENT ...]
"""

import argparse
import os
import sys

import torch

from tests.cuda_stub import run


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--workers", type=int, help="how many processes run tests on the stub")
    parser.add_argument("-m", dest="markers", help="run only the CUDA tests with these markers")
    options, others = parser.parse_known_args()
    markers = f"cuda and ({options.markers})" if options.markers else "cuda"
    command = [sys.executable, "-m", "pytest", "-q", "-m", markers, *others]
    if torch.cuda.is_available():
        # In one process, because tests that shared a card would change each other's free memory.
        print("This machine has a card, so the CUDA tests run on that.", flush=True)
        os.execv(sys.executable, command)
    elif reason := run.obstacle():
        print(f"The CUDA tests did NOT run: there is no card, and {reason}.")
    else:
        if options.workers:
            command += ["--numprocesses", str(options.workers), "--dist", "worksteal"]
        os.execve(sys.executable, command, run.environment(devices=2))


if __name__ == "__main__":
    main()
