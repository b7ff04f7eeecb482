"""Wording that findings share."""

from collections.abc import Iterable, Sequence
from itertools import groupby

_MOST_RUNS = 8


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
