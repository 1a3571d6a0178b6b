"""`checkmate-py frontier`: what each saving of memory costs in time."""

import argparse
import json

from ..api.tradeoff import frontier
from ..report.figures import new_figure
from .models import add_model_arguments, load_model
from .plan import add_search_arguments, check_output, describe, search_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--points", type=int, default=8, metavar="N", help="default: 8")
    add_search_arguments(parser, time_limit=60, scope="all the searches together")
    parser.add_argument("--plot", metavar="FILE", help="draw it, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print one object, with the plans")


def run(args: argparse.Namespace) -> None:
    options = search_options(args)
    check_output(args.plot)
    if args.plot:
        new_figure()  # so that a missing matplotlib is reported before the search
    plans = frontier(*load_model(args), args.points, **options)
    print(json.dumps({"plans": list(map(describe, plans))}) if args.json else plans)
    if args.plot:
        plans.plot(args.plot)
