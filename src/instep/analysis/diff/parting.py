"""Follows one rank through both runs, and picks the difference that is to blame."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from instep.analysis.diff import matching
from instep.analysis.diff.matching import Difference, Side
from instep.records import fingerprints as fp
from instep.records.recording import Stream

Cause = Literal["control flow", "inputs", "constants", "generator", "operation", "state"]


@dataclass
class Parting:
    rank: int
    step: int
    blamed: Difference
    proof: Difference  # the first that is part of the training; it may be the blamed one
    others: list[Difference]  # all of that step
    earlier: tuple[int, Difference] | None  # the first one in an earlier step, which left that step unchanged
    facts: tuple[dict[str, str], dict[str, str]]


@dataclass
class Followed:
    parting: Parting | None = None
    steps: list[int] = field(default_factory=list)  # the first and the last that were compared
    events: int = 0
    aside: tuple[int, Difference] | None = None  # the first values that differ without reaching the training
    overflowed: bool = False


def follow(rank: int, a: Stream, b: Stream, keeps: Callable[[fp.Site], bool], until: int | None) -> Followed:
    followed, sides = Followed(), (Side(a, keeps), Side(b, keeps))
    harmless: set[Hashable] = set()
    while a.step is not None and b.step is not None and (until is None or max(a.step, b.step) <= until):
        step = min(a.step, b.step)
        if a.step != b.step:  # one record begins later
            (a if a.step == step else b).take(step, matching.ROUND)
            continue
        outcome = matching.compare_step(*sides, step)
        followed.steps[1:] = [step] if followed.steps else [step, step]
        followed.events += outcome.events
        followed.overflowed |= outcome.overflowed
        if proof := next((each for each in outcome.differences if each.firm), None):
            blamed = _trace_back(proof, outcome.differences, harmless)
            facts = a.facts_at(step), b.facts_at(step)
            followed.parting = Parting(rank, step, blamed, proof, outcome.differences, followed.aside, facts)
            break
        for each in outcome.differences:
            harmless.add(matching.identity(each.event.site))
            if not followed.aside and each.differs(fp.OUTPUTS) and each.event.site.kind != "generator":
                followed.aside = step, each
    return followed


def cause(difference: Difference) -> Cause:
    kind = difference.event.site.kind
    if not (difference.a and difference.b):
        return "control flow"
    if kind in ("gradient", "weights", "initial", "setting", "backward"):
        return "state"
    if kind in ("input", "loss") or difference.differs(fp.INPUTS):
        return "inputs"
    if difference.differs(fp.GENERATOR):
        return "generator"
    if kind == "batch":
        return "inputs"
    return "constants" if difference.differs(fp.CONSTANTS) else "operation"


def _trace_back(proof: Difference, differences: list[Difference], harmless: set[Hashable]) -> Difference:
    """Step back through the differences before the proof, until one explains itself.

    Those at sites that differed in an earlier step without effect, such as logging, are passed over.
    """
    before = differences[: differences.index(proof)]
    suspects = [each for each in before if _is_suspect(each) and matching.identity(each.event.site) not in harmless]
    blamed = proof
    while suspects and _has_earlier_cause(blamed, suspects[-1]):
        blamed = suspects.pop()
    return blamed


def _is_suspect(difference: Difference) -> bool:
    site = difference.event.site
    if difference.a and difference.b:
        return site.kind != "generator" and difference.differs(fp.OUTPUTS)
    # An operation that gives no tensor, such as `item`, changes nothing.
    return bool(difference.event.layout) and site.kind in ("op", "module") and site.phase != "evaluation"


def _has_earlier_cause(difference: Difference, before: Difference) -> bool:
    if cause(difference) == "control flow" and difference.event.site.kind in ("op", "module"):
        return cause(before) == "control flow" and before.order[0] == difference.order[0]
    return difference.event.site.kind != "op" or cause(difference) == "inputs"
