"""Plain text for a terminal."""

from collections import Counter
from collections.abc import Mapping, Sequence


def printable(text: str) -> str:
    """A name cannot break a line, or send a terminal a command."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def abridged(items: Sequence[str], most: int) -> str:
    return ", ".join(items if len(items) <= most else [*items[:most], "..."])


def commonest(counts: Mapping[str, int], most: int = 3) -> str:
    """Such as "5 relu, 4 addmm, 1 mul, ..."."""
    return abridged([f"{count} {kind}" for kind, count in Counter(counts).most_common()], most)


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
