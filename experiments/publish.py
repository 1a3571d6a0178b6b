"""Run the experiments, and write the tables and plots that the docs show.

Each runs in a new process. Those that give times run alone, and the others share the cores. A run's
rows and set-up are kept in experiments/published, and the docs are drawn from those files alone.
"""

import argparse
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from . import harness, headline, showing
from .harness import ROOT

PUBLISHED = ROOT / "experiments" / "published"
PAGES = ROOT / "README.md", ROOT / "docs" / "experiments.md"
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end of figures -->)", re.DOTALL)
_GRAPHS = "GRAPHS"  # stands for the folder that --graphs names

Record = dict[str, Any]


class Run(NamedTuple):
    """`plot` describes the picture, if the docs show one."""

    arguments: str = ""
    plot: str = ""
    is_timed: bool = True
    needs_cuda: bool = False


RUNS = {
    "times": Run(plot="Step times over checkpointing's and eager's"),
    "peers": Run(plot="Measured peak against measured step time"),
    "fusion": Run(),
    "long": Run(plot="Peak against step time on long sequences"),
    "pace": Run(needs_cuda=True),
    "overhead": Run(),
    "scaling": Run(plot="Planning time and memory"),
    "solvers": Run(
        "--models resnet50 densenet121 unet llama --time-limit 5",
        "Cost and solve time against budget",
    ),
    "zoo": Run(is_timed=False),
    "batch_size": Run(plot="The largest batch", is_timed=False),
    "automatic": Run("--cards 0.5 --time-limit 3", is_timed=False, needs_cuda=True),
    "approximation": Run(f"{_GRAPHS} --time-limit 5", "Cost over the optimum", is_timed=False),
    "floors": Run(is_timed=False),
    "offload": Run(
        "--layers 4 --budgets 10 --time-limit 3",
        "The simulated step against the link's speed",
        is_timed=False,
        needs_cuda=True,
    ),
    "longest": Run(is_timed=False, needs_cuda=True),
    "whole": Run(is_timed=False, needs_cuda=True),
    "records": Run(f"{_GRAPHS} --time-limit 20", is_timed=False),
}


def _words(name: str, is_quick: bool = False) -> list[str]:
    """What follows `python`."""
    stub = ["-m", "tests.cuda_stub.run"] * RUNS[name].needs_cuda
    arguments = "--quick" if is_quick else RUNS[name].arguments
    return [*stub, "-m", f"experiments.{name}", *arguments.split()]


def _run(name: str, args: argparse.Namespace, is_alone: bool) -> bool:
    """Only a whole run with no failed row replaces the published one."""
    words = _words(name, args.quick)
    print("python", *words, file=sys.stderr, flush=True)
    command = [sys.executable, *(args.graphs if each == _GRAPHS else each for each in words)]
    environment = os.environ | ({} if is_alone else {"OMP_NUM_THREADS": "1"})
    start = time.monotonic()
    if subprocess.call([*command, "--out", args.out], cwd=ROOT, env=environment):
        return False
    print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    record = json.loads((args.out / f"{name}.json").read_text("utf-8"))
    record["command"] = shlex.join(["python", *words])
    folder = args.out if args.quick else PUBLISHED
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(_as_json(record), "utf-8")
    return True


def _as_json(record: Record) -> str:
    """A line for each row, so that a difference can be read."""
    setup = json.dumps({key: each for key, each in record.items() if key != "rows"})
    rows = ",\n".join(map(json.dumps, record["rows"]))
    return f'{setup[:-1]}, "rows": [\n{rows}\n]}}\n'


def read(folder: Path = PUBLISHED) -> dict[str, Record]:
    paths = (folder / f"{name}.json" for name in RUNS)
    return {path.stem: json.loads(path.read_text("utf-8")) for path in paths if path.exists()}


def _block(name: str, record: Record) -> str:
    table = importlib.import_module(f"experiments.{name}").summarize(record["rows"])
    when = f"{record['started'][:10]}, on the package as of commit {record['commit']}"
    parts = [f"```sh\n{record['command']}\n```", showing.markdown(table)]
    parts += [f"![{RUNS[name].plot}](img/{name}.png)"] * bool(RUNS[name].plot)
    return "\n\n".join([*parts, f"{harness.hardware(record)}. Run on {when}."])


def filled(page: str, records: Mapping[str, Record]) -> str:
    """The page with its figures drawn from `records`. A block with no record is left empty."""

    def fill(found: re.Match[str]) -> str:
        start, name, end = found.groups()
        if name == "headline":
            text = headline.markdown({key: each["rows"] for key, each in records.items()})
        else:
            text = _block(name, records[name]) if name in records else ""
        return f"{start}\n{text}\n\n{end}"

    return _BLOCK.sub(fill, page)


def _write_docs(records: Mapping[str, Record], root: Path) -> None:
    (root / "docs" / "img").mkdir(parents=True, exist_ok=True)
    for page in PAGES:
        text = filled(page.read_text("utf-8"), records)
        (root / page.relative_to(ROOT)).write_text(text, "utf-8")
    for name, record in records.items():
        if RUNS[name].plot:
            draw = importlib.import_module(f"experiments.{name}").draw
            harness.save_plot(root / "docs" / "img" / f"{name}.png", draw, record["rows"], record)


def main() -> int:
    parser = argparse.ArgumentParser("python -m experiments.publish", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(RUNS)}")
    parser.add_argument("--graphs", type=Path, metavar="DIR", help="Moccasin's benchmark graphs")
    parser.add_argument("--out", type=Path, default=Path("results"), metavar="DIR")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--quick", action="store_true", help="small runs, and the docs go to --out")
    how.add_argument("--redraw", action="store_true", help="run nothing, and write the docs again")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in RUNS]:
        parser.error(f"there is no experiment {unknown[0]!r}: choose from {', '.join(RUNS)}")
    names = [] if args.redraw else args.names or list(RUNS)
    if args.quick:  # it has no small form without the graphs
        names = [name for name in names if name != "records"]
    elif wanting := [name for name in names if _GRAPHS in RUNS[name].arguments]:
        if not (args.graphs and args.graphs.is_dir()):
            parser.error(
                f"{' and '.join(wanting)} read the graphs: name their folder with --graphs"
            )
        args.graphs = args.graphs.resolve()
    args.out = args.out.resolve()

    alone = [name for name in names if RUNS[name].is_timed and not args.quick]
    together = [name for name in names if name not in alone]
    pool = ThreadPoolExecutor(2)
    try:
        done = {name: _run(name, args, is_alone=True) for name in alone}
        done |= zip(together, pool.map(lambda n: _run(n, args, False), together), strict=True)
    except KeyboardInterrupt:
        print("interrupted: the finished experiments are kept", file=sys.stderr)
        return 130
    finally:
        pool.shutdown(cancel_futures=True)
        if not args.quick:
            _write_docs(read(), ROOT)
    if failed := [name for name in names if not done[name]]:
        print(f"failed, and not published: {', '.join(failed)}", file=sys.stderr)
        return 1
    if args.quick:
        _write_docs(read(args.out), args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
