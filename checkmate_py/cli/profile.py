"""`checkmate-py profile`: a table of a model's forward pass."""

import argparse
import dataclasses
import json
from typing import Any

from ..api.profiling import Profile, profile
from ..errors import CheckmateError, InputError
from .models import add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--depth", type=int, metavar="N", help="sum by submodule, N levels down")
    parser.add_argument("--json", action="store_true", help="print one object: rows and total")


def run(args: argparse.Namespace) -> None:
    model, inputs = load_model(args)
    try:
        result = profile(model, inputs)
    except CheckmateError:
        raise
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:  # torch's own checks
        raise InputError(
            f"{args.model} fails on --input {' '.join(args.input)}: {error}"
        ) from error
    if args.json:
        report = {"rows": _rows(result, args.depth), "total": result.total._asdict()}
        print(json.dumps(report, default=lambda dtype: str(dtype).removeprefix("torch.")))
    else:
        print(result.table(args.depth))


def _rows(result: Profile, depth: int | None) -> list[dict[str, Any]]:
    if depth is None:
        return [dataclasses.asdict(row) | {"macs": row.macs} for row in result]
    return [{"module": name, **sums._asdict()} for name, sums in result.by_module(depth).items()]
