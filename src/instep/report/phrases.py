"""Wording that findings share."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

_MOST_RUNS = 8
_LEAST_PERCENT = 1e-6  # float32 cannot resolve a smaller difference, and more zeros are unreadable


def ranks(numbers: Iterable[int]) -> str:
    """'rank 1' or 'ranks 0, 2-7'."""
    ordered = sorted(set(numbers))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_RUNS])
    if len(runs) > _MOST_RUNS:
        text += f" and {sum(map(len, runs[_MOST_RUNS:]))} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def count(number: int, noun: str) -> str:
    """'1 step' or '3 steps'."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def percent(fraction: float) -> str:
    """'0.0082%', '6.8%' or '250%', of a share or a relative difference. Only 0 gives '0%', and only 1 gives '100%'."""
    value = 100 * fraction
    if not math.isfinite(value):
        return "NaN or Inf"
    if value < _LEAST_PERCENT:
        return f"<{_LEAST_PERCENT:f}%" if value else "0%"
    if round(value) == 100 and value != 100:
        return ">99%" if value < 100 else ">100%"
    if value >= 10:
        return f"{value:,.0f}%"
    return f"{value:.{1 - math.floor(math.log10(value))}f}".rstrip("0").removesuffix(".") + "%"


def large_number(number: int) -> str:
    """'70.6 billion', '1.8 million' or '320,000'."""
    for unit, word in (10**12, "trillion"), (10**9, "billion"), (10**6, "million"):
        if number >= unit:
            return f"{number / unit:.1f} {word}"
    return f"{number:,}"


def names(items: Sequence[str], most: int = 4) -> str:
    """'`a`, `b` and 3 more'."""
    text = ", ".join(f"`{item}`" for item in items[:most])
    return text if len(items) <= most else f"{text} and {len(items) - most} more"
