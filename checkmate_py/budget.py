"""Read a budget as users write it, and write sizes as users read them."""

import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, TypeVar

from .errors import InputError

_ACCEPTED = (
    'give bytes (2**30, 6e9), a size ("6GiB", "500 MB", "800 B"),'
    ' a share of the unplanned peak ("50%", 0.5), "min", "auto" or "20GiB total"'
)
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_TEXT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e([+-]?\d+))?)\s*(%|[a-z]*)", re.ASCII)
_LARGEST_AMBIGUOUS = 100  # from 1 to here, a bare number could be bytes, a share or a percentage
_LONGEST_BUDGET, _LARGEST_EXPONENT = 100, 40
# Arithmetic on a number takes time in the square of its length. Any float fits, written in full.
_LONGEST_NUMERAL = 1100

_Number = TypeVar("_Number")


@dataclass(frozen=True)
class Budget:
    """An absolute size, a share of the unplanned peak, or with neither the lowest peak found.

    An `auto` budget is what the device has free, or what a `card` of so many bytes would have. With
    a `total`, the device is taken to be no larger than that.
    `unit` is the one that the size was written in.
    """

    size: int | None = None
    share: Fraction | None = None
    auto: bool = False
    card: int | None = None
    unit: str = field(default="", compare=False, repr=False)
    total: int | None = None

    @property
    def is_min(self) -> bool:
        return self.size is None and self.share is None and not self.auto

    def resolve(self, baseline_peak: int) -> int | Literal["min"]:
        if self.auto:
            raise InputError(
                '"auto" and a total are for solve, within and max_batch_size: give a size here'
            )
        if self.share is not None:
            return math.floor(self.share * baseline_peak)
        return "min" if self.size is None else self.size

    def enough_for(self, peak: int, baseline_peak: int) -> str:
        """A budget just large enough for `peak`, written as this one was."""
        if self.share is not None:
            one, unit = Fraction(max(baseline_peak, 1), 100), "%"
        else:
            unit = self.unit or "b"
            one, unit = Fraction(_UNITS[unit]), f" {unit.upper().replace('I', 'i')}"
        places = 0 if one == 1 else max(2 - math.floor(math.log10(max(peak, 1) / one)), 0)
        return f"{math.ceil(peak / one * 10**places) / 10**places:.{places}f}{unit}"


def parse_budget(value: object, *, bare_integers: bool = False) -> Budget:
    """Read `value`. With `bare_integers`, a whole number is a size however small it is."""
    if isinstance(value, Budget):
        return value
    if isinstance(value, str) and value.strip().lower() == "auto":
        return Budget(auto=True)
    if isinstance(value, str) and (text := value.strip()).lower().endswith("total"):
        if (size := parse_budget(text[: -len("total")][: _LONGEST_BUDGET + 1]).size) is None:
            raise InputError(f'a total must be a size, as in "20GiB total", not {value[:100]!r}')
        return Budget(auto=True, total=size)
    number, unit = _split(value)
    if number is None:
        return Budget()
    if abs(number) > 10**_LARGEST_EXPONENT:
        raise InputError(f"the budget is beyond the limit of 1e{_LARGEST_EXPONENT}: {_ACCEPTED}")
    if number <= 0:
        raise InputError(f"the budget must be above zero, not {value!r}: {_ACCEPTED}")
    if unit == "%":
        return Budget(share=number / 100)
    if unit:
        if number * _UNITS[unit] < 1:
            raise InputError(f"the budget {value!r} is less than one byte: {_ACCEPTED}")
        return Budget(size=math.floor(number * _UNITS[unit]), unit=unit)
    if number < 1:
        return Budget(share=number)
    if number <= _LARGEST_AMBIGUOUS and not (bare_integers and number.denominator == 1):
        plain = f"{float(number):g}"
        percent = "100" if number == 1 else plain
        raise InputError(
            f"the budget {value!r} could mean bytes or a share of the peak:"
            f' write "{percent}%" for a share, or add a unit, as in "{plain} GiB" or "{plain} B"'
        )
    return Budget(size=math.floor(number))


def _split(value: object) -> tuple[Fraction | None, str]:
    """The number and its unit; no number for "min"."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text == "min":
            return None, ""
        if len(text) > _LONGEST_BUDGET:
            raise InputError(
                f"the budget has {len(text):,} characters, and the limit is {_LONGEST_BUDGET}:"
                f" {_ACCEPTED}"
            )
        if (match := _TEXT.fullmatch(text)) is None:
            raise InputError(f"cannot read the budget {value[:100]!r}: {_ACCEPTED}")
        numeral, exponent, unit = match.groups()
        if unit not in ("", "%", *_UNITS):
            raise InputError(f"the budget {value!r} has an unknown unit: {_ACCEPTED}")
        if abs(int(exponent or 0)) > _LARGEST_EXPONENT:
            raise InputError(
                f"the budget {value!r} has an exponent beyond the limit of {_LARGEST_EXPONENT}:"
                f" {_ACCEPTED}"
            )
        return Fraction(numeral), unit
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputError(f"the budget cannot be a {type(value).__name__}: {_ACCEPTED}")
    if isinstance(value, numbers.Integral):
        return Fraction(int(value)), ""
    if not math.isfinite(value):
        raise InputError(f"the budget must be finite, not {value!r}: {_ACCEPTED}")
    return Fraction(repr(float(value))), ""


def bounded(parse: Callable[[str], _Number]) -> Callable[[str], _Number]:
    """A reader of a file's numbers that refuses one too long to compute with."""

    def parse_if_short(numeral: str) -> _Number:
        if len(numeral) > _LONGEST_NUMERAL:
            raise InputError(
                f"the number {numeral[:20]}... has {len(numeral):,} characters, and the limit is"
                f" {_LONGEST_NUMERAL:,}"
            )
        return parse(numeral)

    return parse_if_short


def format_above(size: float, other: float) -> str:
    """For a size that is set beside a smaller one, and must not read the same."""
    text = format_bytes(size)
    is_alike = size > other and text == format_bytes(other)
    return f"{text} plus {format_bytes(size - other)}" if is_alike else text


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
