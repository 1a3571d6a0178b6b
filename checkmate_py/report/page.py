"""One self-contained HTML page for a plan. It has no script, and fetches nothing."""

import base64
import io
import os
import sys
from collections.abc import Iterable
from html import escape
from pathlib import Path

from ..budget import format_bytes
from ..errors import InputError
from ..planning.solution import Solution
from ..text import printable
from . import tiles
from .explanation import HEADER, Explanation, explain
from .figures import plan_figure
from .summary import rows as summary_rows

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #202124; background: white;
  max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin-top: 2rem; border-bottom: 1px solid #dadce0 }
img { width: 100%; height: auto }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem 1.2rem .15rem 0; text-align: left; vertical-align: top }
th, .figures td { white-space: nowrap }
.figures td:first-child { white-space: normal }
.summary { width: 100%; table-layout: fixed }
.summary th { width: 6.5rem; padding-right: .5rem }
.summary td { padding-right: 0; white-space: pre-line }
p, .summary td { overflow-wrap: anywhere }
tbody th { font-weight: 600 }
.figures :is(thead, tfoot) { font-weight: 600 }
.figures thead { border-bottom: 1px solid #9aa0a6 }
.figures tfoot { border-top: 1px solid #9aa0a6 }
.figures tbody tr:nth-child(even) { background: #f4f6f8 }
.figures tr > :nth-child(n+2):nth-child(-n+5) { text-align: right }
summary { cursor: pointer; margin: 1rem 0; color: #1f66b3 }
@media (max-width: 30rem) {
  .figures { font-size: 12px }
  .figures :is(th, td) { padding-right: .5rem }
  .figures th { white-space: normal }
}
"""


def write_page(plan: Solution, title: str, path: str | os.PathLike[str]) -> None:
    page = render(plan, title)
    try:
        Path(path).write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write the report {path}: {error.strerror}") from error


def render(plan: Solution, title: str) -> str:
    title, explanation = escape(printable(title)), explain(plan)
    summary = "".join(
        f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>\n"
        for name, text in summary_rows(plan).items()
    )
    everything, details = explain(plan, sys.maxsize), ""
    if len(everything.rows) > len(explanation.rows):
        details = f"<details><summary>Every submodule</summary>{_submodules(everything)}</details>"
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Memory plan for {title}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>Memory plan for {title}</h1>
<table class="summary">{summary}</table>
<h2>Will it fit the card?</h2>
{_card(plan)}
<h2>The step</h2>
<img alt="Memory over the step, and the recompute and keep matrices" src="{_image(plan)}">
<p>A stage ends with an operator's first run. The grey lines part forward from backward.</p>
<h2>By submodule</h2>
<p>{escape(explanation.describe_peak())}</p>
<p>A tensor counts for the submodule that made it. Kept is what is still held when forward ends.</p>
{_submodules(explanation)}
{details}
{_tiles(explanation)}</body>
</html>
"""


def _card(plan: Solution) -> str:
    besides = plan.besides
    parts = {
        "The step's budget": plan.budget_bytes,
        "Weights and buffers": besides.weight_bytes,
        "Inputs": besides.input_bytes,
        "Optimizer state (Adam: two values for each trained weight)": besides.adam_bytes,
    }
    rows = [(name, format_bytes(size)) for name, size in parts.items()]
    missing = "the device's own context and what its allocator loses to fragmentation"
    if plan.prepared.abstract:
        missing = f"kernel workspace, which needs a real device to measure, {missing}"
    total = "In all", format_bytes(sum(parts.values()))
    return f"{_table(('Memory', 'Size'), rows, total)}\n<p>Not in this total: {missing}.</p>"


def _submodules(explanation: Explanation) -> str:
    rows = (row.cells() for row in explanation.rows)
    return _table(HEADER, rows, explanation.total.cells("Total"))


def _tiles(explanation: Explanation) -> str:
    if not explanation.tiles:
        return ""
    loops = _table(tiles.HEADER, (each.cells() for each in explanation.tiles), ())
    return f"<h2>Tiles</h2>\n<p>Each loop counts above as one operator.</p>\n{loops}\n"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]], footer: Iterable[str]) -> str:
    def line(cells: Iterable[str], tag: str = "td") -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return (
        f'<div><table class="figures"><thead>{line(header, "th")}</thead>'
        f"<tbody>{''.join(map(line, rows))}</tbody><tfoot>{line(footer)}</tfoot></table></div>"
    )


def _image(plan: Solution) -> str:
    image = io.BytesIO()
    plan_figure(plan).savefig(image, format="png", dpi=160)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode('ascii')}"
