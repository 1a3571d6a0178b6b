"""Rows as Markdown tables, and the parts that the plots share."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]

SPREAD = "Marks are medians of paired rounds, and lines span their quartiles."


def grouped(rows: list[Row], column: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def markdown(lines: Iterable[Sequence[Any]]) -> str:
    """Tables, each with its header first. An empty line ends one."""
    tables = []
    for header, *body in (list(each) for full, each in itertools.groupby(lines, bool) if full):
        cells = ([_text(cell) for cell in line] for line in (header, ["---"] * len(header), *body))
        tables.append("\n".join(f"| {' | '.join(line)} |" for line in cells))
    return "\n\n".join(tables)


def _text(cell: Any) -> str:
    return " ".join(str(cell).split()).replace("|", "\\|").replace("<", "&lt;")


def with_spread(row: Row, column: str, style: str = ".2f") -> str:
    """The value, then its quartiles if the row has them."""
    if column not in row:
        return ""
    if f"{column}_low" not in row:
        return format(row[column], style)
    median, low, high = (format(row[column + end], style) for end in ("", "_low", "_high"))
    return f"{median} ({low} to {high})"


def whiskers(rows: list[Row], column: str) -> list[list[float]]:
    """How far each row's quartiles lie below and above its value, as matplotlib takes errors."""
    return [
        [abs(row.get(column + end, row[column]) - row[column]) for row in rows]
        for end in ("_low", "_high")
    ]


def draw_ratios(axes: Axes, labels: Sequence[str], rows: list[Row], column: str) -> None:
    values = [row[column] for row in rows]
    axes.errorbar(values, labels, xerr=whiskers(rows, column), fmt="o", capsize=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)


_STYLES = {"%": "+.1f", "µs": ".0f", "objects": ".0f"}


def checks_table(rows: list[Row]) -> list[Any]:
    """For rows with a check, a model, a value and its unit.

    The checks that ran on the same models share a table, and those of one model come last.
    """
    tables: dict[tuple[str, ...], list[list[Row]]] = {}
    for found in grouped(rows, "check").values():
        tables.setdefault(tuple(row["model"] for row in found), []).append(found)

    def title(row: Row) -> str:
        check, unit = row["check"][0].upper() + row["check"][1:], row["unit"]
        return f"{check}, {unit}" if unit.startswith("over") else f"{check} ({unit})"

    def cell(row: Row) -> str:
        return with_spread(row, "value", _STYLES.get(row["unit"], ".2f"))

    lines: list[Any] = []
    singles = []
    for names, checks in tables.items():
        if len(names) == 1:
            singles += [(title(row), row["model"], cell(row)) for (row,) in checks]
        else:
            lines.append(("Model", *(title(found[0]) for found in checks)))
            lines += [(name, *(cell(c[i]) for c in checks)) for i, name in enumerate(names)]
            lines.append(())
    return lines + [("Check", "Model", "Result"), *singles] * bool(singles)


def draw_checks(figure: Figure, rows: list[Row]) -> None:
    """A panel for each check that is a ratio of times."""
    checks = grouped(
        [r for r in rows if r["unit"].startswith("over") and "value_low" in r], "check"
    )
    figure.set_size_inches(max(3.4 * len(checks), 7), 3.4)
    for place, (check, found) in enumerate(checks.items(), start=1):
        axes = figure.add_subplot(1, len(checks), place, xlabel=f"{check},\n{found[0]['unit']}")
        draw_ratios(axes, [row["model"] for row in found], found, "value")
    figure.suptitle(SPREAD, fontsize=9)
