"""The `checkmate-py` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ..errors import CheckmateError

# Each command is a module with `add_arguments` and `run`. Only the one named is imported, so
# that `schedule` and `--help` start without torch.
_COMMANDS = {
    "plan": "plan a model's training step within a memory budget",
    "frontier": "list plans from the lowest peak up, each with its extra time",
    "max-batch": "find the largest batch that fits a budget",
    "profile": "list each node's shape, bytes and FLOPs",
    "schedule": "schedule a graph from a JSON file, without torch",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="checkmate-py", description="Fit a PyTorch training step into a memory budget."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    try:
        for name, summary in _COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=summary)
            if argv and argv[0] == name:
                command = importlib.import_module(f".{name.replace('-', '_')}", __name__)
                command.add_arguments(subparser)
                subparser.set_defaults(run=command.run)
        args = parser.parse_args(argv)
        args.run(args)
    except CheckmateError as error:
        print(f"checkmate-py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("checkmate-py: interrupted", file=sys.stderr)
        return 130
    return 0
