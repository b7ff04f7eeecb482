"""Counts what two records had in common, and says it in a few words."""

from collections import Counter
from dataclasses import dataclass, field

from instep.report import phrases

_UPDATES = "weights", "final", "leaf"
_NOUNS = {  # of each kind that a pass names, in the singular and the plural
    ("batch",): ("batch", "batches"),
    ("output",): ("model output", "model outputs"),
    ("loss",): ("loss", "losses"),
    ("gradient",): ("gradient", "gradients"),
    _UPDATES: ("weight tensor", "weight tensors"),
    ("saved", "converted"): ("saved or converted value", "saved or converted values"),
    ("module",): ("module call", "module calls"),
    ("op",): ("operation", "operations"),
}


@dataclass
class ComparedCounts:
    ranks: set[int] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)  # the first and the last that each pair of processes finished
    kinds: Counter[str] = field(default_factory=Counter)  # events that could be read in both runs
    unreadable: int = 0

    @property
    def has_updates(self) -> bool:
        return any(self.kinds[kind] for kind in _UPDATES)

    def amounts(self) -> list[str]:
        counts = ((sum(self.kinds[kind] for kind in kinds), nouns) for kinds, nouns in _NOUNS.items())
        return [f"{count:,} {nouns[count != 1]}" for count, nouns in counts if count]

    def text(self) -> str:
        first, last = min(self.steps, default=None), max(self.steps, default=None)
        span = "no optimizer step" if first is None else f"step {first}" if first == last else f"steps {first}-{last}"
        return f"{phrases.count(len(self.ranks), 'rank')}, {span}: {', '.join(self.amounts())}"
