"""What the experiments share: options, a CSV file written row by row, the set-up, and a plot."""

import argparse
import contextlib
import csv
import datetime
import importlib.metadata
import json
import math
import os
import platform
import shlex
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from . import measuring, models, showing
from .measuring import Spread
from .showing import Row

ROOT = Path(__file__).parent.parent
# For an experiment that is a list of checks. Each gives figures: a label, a value and its unit.
CHECK_COLUMNS = ("check", "model", *measuring.spread_columns("value"), "unit")
Figures = Iterable[tuple[str, float | Spread, str]]

_PACKAGES = (
    "checkmate-py", "torch", "torchvision", "transformers", "ortools", "pulp", "numba", "scipy",
)  # fmt: skip
STUB = "Stub H100"  # the name that the pretend card gives
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(f"python -m experiments.{name}", description=description)
    made.set_defaults(name=name)
    made.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    made.add_argument(
        "--out", type=Path, default=Path("results"), metavar="DIR", help="default: results"
    )
    made.add_argument("--plot", type=Path, metavar="FILE", help=f"default: DIR/{name}.png")
    return made


def add_model_arguments(made: argparse.ArgumentParser, default: Sequence[str]) -> None:
    made.add_argument(
        "--models", nargs="+", choices=models.NAMES, help=f"default: {' '.join(default)}"
    )
    made.add_argument("--size", choices=models.SIZES, help="default: suite")
    add_device_argument(made)


def add_device_argument(made: argparse.ArgumentParser) -> None:
    devices = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    made.add_argument("--device", choices=devices, default="cpu")


def model_size(args: argparse.Namespace) -> models.Size:
    return args.size or ("tiny" if args.quick else "suite")


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
        return kind(text)

    return number


class Log:
    """Each row is on disk as soon as it is added. Its `status` is "ok" unless it says otherwise."""

    def __init__(self, file: Any, columns: Sequence[str]) -> None:
        self.rows: list[Row] = []
        self._file, self._writer = file, csv.DictWriter(file, [*columns, "status", "error"])
        self._writer.writeheader()
        file.flush()

    def add(self, **row: Any) -> None:
        row.setdefault("status", "ok")
        self._writer.writerow({name: _cell(value) for name, value in row.items()})
        self._file.flush()
        self.rows.append(row)
        shown = (f"{v:.4g}" if isinstance(v, float) else ascii(v).strip("'") for v in row.values())
        print(*shown, sep="  ", file=sys.stderr, flush=True)

    def add_figures(self, model: str, figures: Figures) -> None:
        for label, value, unit in figures:
            values = value.columns("value") if isinstance(value, Spread) else {"value": value}
            self.add(check=label, model=model, **values, unit=unit)

    @contextlib.contextmanager
    def attempt(self, **labels: Any) -> Iterator[None]:
        """An error inside becomes a failed row, and the experiment goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            text = " ".join(f"{type(error).__name__}: {error}".split())
            self.add(**labels, status="failed", error=text[:500])


def _cell(value: Any) -> Any:
    """A spreadsheet must not take text for a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value


def run(
    args: argparse.Namespace,
    columns: Sequence[str],
    measure: Callable[[argparse.Namespace, Log], None],
    draw: Callable[[Figure, list[Row]], None],
    summarize: Callable[[list[Row]], list[Sequence[Any]]],
) -> int:
    """Return the exit status: 1 if a row failed, and 130 after Ctrl-C.

    `draw` and `summarize` are given the rows that did not fail. The summary is printed as Markdown.
    """
    plot = args.plot or args.out / f"{args.name}.png"
    setup, record, interrupted = _setup(args), args.out / f"{args.name}.json", False
    try:
        for folder in args.out, plot.parent:
            folder.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(setup, indent=2) + "\n")
    except OSError as error:
        print(f"cannot write to {error.filename}: {error.strerror}", file=sys.stderr)
        return 2
    with open(args.out / f"{args.name}.csv", "w", newline="", encoding="utf-8") as file:
        log = Log(file, columns)
        try:
            measure(args, log)
        except KeyboardInterrupt:
            interrupted = True
    record.write_text(json.dumps(setup | {"rows": log.rows}, indent=2) + "\n")
    good = [row for row in log.rows if row["status"] != "failed"]
    failed = len(log.rows) - len(good)
    notes = [f"{failed} of {len(log.rows)} rows failed: see {args.name}.csv"] * bool(failed)
    notes += ["interrupted: these are the finished rows"] * interrupted
    if good:
        print(showing.markdown(summarize(good)))
    if notes:
        print(*notes, sep="\n", file=sys.stderr)
    save_plot(plot, draw, good, setup, notes)
    return 130 if interrupted else int(bool(failed))


def save_plot(
    path: Path,
    draw: Callable[[Figure, list[Row]], None],
    rows: list[Row],
    setup: dict[str, Any],
    notes: Sequence[str] = (),
) -> None:
    figure = Figure(dpi=110, layout="constrained")
    if rows:
        draw(figure, rows)
    caption = "\n".join([*notes, hardware(setup)])
    figure.supxlabel(caption, fontsize=11 if notes else 8, color="red" if notes else "grey")
    figure.savefig(path)


def hardware(setup: dict[str, Any]) -> str:
    threads, versions = setup["threads"], setup["versions"]
    cpu = f"{setup['cpu']}, {threads} of {setup['cores']} cores"
    card = "The CUDA stub, not a card" if setup["gpu"] == STUB else setup["gpu"]
    return f"{card or cpu}, Python {versions['python']}, torch {versions['torch']}"


def _setup(args: argparse.Namespace) -> dict[str, Any]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    on_gpu = getattr(args, "device", "cpu") == "cuda"
    return {
        "command": shlex.join(["python", "-m", f"experiments.{args.name}", *sys.argv[1:]]),
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": _commit(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if on_gpu else None,
        "versions": {"python": platform.python_version()}
        | {name: installed.get(name) for name in _PACKAGES},
    }


def _commit() -> str | None:
    """The last commit that changed the package, or None outside a checkout."""
    if not (ROOT / ".git").exists():
        return None

    def git(*words: str) -> str:
        command = ["git", *words, "--", "checkmate_py", "solvers"]
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()

    return git("log", "-1", "--format=%h") + " with changes" * bool(git("status", "--short"))


def _processor() -> str:
    described = Path("/proc/cpuinfo")
    for line in described.read_text().splitlines() if described.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
