"""Fixes the sources of nondeterminism: each gives the same values in every launch unless that launch varies it.

Ranks still differ from one another as they would in the real job.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from xxhash import xxh3_64_intdigest

from instep.check import events
from instep.check.launch.plan import Variation
from instep.check.probes import journal, position
from instep.report.places import Place


@dataclass
class _Sources:
    variation: Variation = field(default_factory=Variation)  # which of them this launch varies
    noted: set[str] = field(default_factory=set)
    uses: Counter[str] = field(default_factory=Counter)


sources = _Sources()


def site(stack: tuple[Place, ...]) -> str:
    return stack[0].site if stack else ""


def suspect(kind: events.SuspectKind, what: str, stack: tuple[Place, ...], key: str | None = None) -> str:
    """Record a source when it is first used, and return the key by which a launch varies it."""
    key = key or f"{kind}@{site(stack)}"
    if key not in sources.noted:
        sources.noted.add(key)
        journal.write(events.Suspect(key, kind, what, stack))
    return key


def entropy(key: str) -> int:
    """64 bits that stand for the operating system's."""
    sources.uses[key] += 1
    source = f"{key} {sources.variation.varies(key)} {journal.lineage.name} {sources.uses[key]}"
    return xxh3_64_intdigest(source.encode(errors="replace"))


def is_flipped(key: str) -> bool:
    """Which of two orders to take. Neighbouring ranks take different ones."""
    return sources.variation.varies(key) != (position.rank() % 2 == 1)


def in_some_order(key: str, results: Iterable[Any]) -> Iterator[Any]:
    """Results that would come as they finish: in the order of their start, or with neighbours exchanged."""
    results = iter(results)
    while pair := list(islice(results, 2)):
        yield from reversed(pair) if is_flipped(key) else pair


def hashed(key: str, text: str) -> int:
    """Stands for the hash of a string, which Python salts anew in each process."""
    source = f"{sources.variation.varies(key)} {position.rank()} {text}"
    return xxh3_64_intdigest(source.encode(errors="replace")) - (1 << 63)
