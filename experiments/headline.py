"""The README's figures, summed up from the rows of the experiments."""

import statistics
import textwrap
from collections.abc import Iterable, Iterator, Mapping

from .showing import Row
from .times import AT_CHECKPOINTINGS_PEAK, GRAPH, WITHIN


def markdown(rows: Mapping[str, list[Row]]) -> str:
    options: Row = {"initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False}
    return "\n".join(textwrap.fill(claim, 110, **options) for claim in _claims(rows))


def _span(values: Iterable[float], style: str = ".2f") -> str:
    found = sorted(values)
    return " to ".join(dict.fromkeys(format(each, style) for each in (found[0], found[-1])))


def _mean(values: list[float]) -> str:
    return f"**{statistics.geometric_mean(values):.2f}** ({_span(values)} on {len(values)} models)"


def _claims(rows: Mapping[str, list[Row]]) -> Iterator[str]:
    def column(name: str, key: str, **wanted: str) -> list[float]:
        return [
            row[key] for row in rows.get(name, ()) if key in row and wanted.items() <= row.items()
        ]

    if found := column("pace", "over_own", job="trl_lora"):
        worst = max(column("pace", "over_own", budget="same peak"))
        yield (
            "In a model of an H100, which is no measurement, TRL's LoRA step on a Llama of 1B "
            f"takes **{found[0]:.2f}** of the time that it takes with TRL's defaults, at the same "
            f"peak. With more memory it takes {found[-1]:.2f}. The worst of five such jobs takes "
            f"{worst:.2f}."
        )
    graph, within = (
        column("times", "value", check=AT_CHECKPOINTINGS_PEAK.format(way))
        for way in (GRAPH, WITHIN)
    )
    if graph:
        yield (
            "At the peak of per-block `torch.utils.checkpoint`, the time over that step's is "
            f"{_mean(graph)} with `solve`, and {_mean(within)} with `within`, which `attach` uses."
        )
    if found := column("peers", "time_over_compile"):
        yield (
            "With `fuse=True`, the time over `torch.compile`'s, at its peak with an "
            f"`activation_memory_budget` of 0.5, is {_mean(found)}."
        )
    if found := column("long", "time_over_peer", at_the_peak_of="chunked loss"):
        yield (
            "On long sequences, at the peak of checkpointing with a chunked loss, the time of a "
            f"plan with tiles over that step's is {_mean(found)}."
        )
    if floors := rows.get("floors"):
        exact, tiled = (
            _span((row[key] / row["eager_bytes"] for row in floors), ".0%")
            for key in ("exact_bytes", "tiled_bytes")
        )
        yield f"The lowest peak is {exact} of eager's with eager's bits, and {tiled} with tiles."
    if zoo := rows.get("zoo"):
        yield (
            f"{sum(row.get('difference') == 'none' for row in zoo)} of {len(zoo)} torchvision and "
            "Hugging Face models gave eager's results, bit for bit, within their budgets."
        )
