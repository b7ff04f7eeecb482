"""Follows one rank through both runs, and picks the difference that is to blame."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from instep.record import events as fp
from instep.record.diff import matching
from instep.record.diff.matching import Difference, Side
from instep.record.reader import Stream

Cause = Literal["control flow", "inputs", "constants", "generator", "operation", "state"]
NAMED_TENSORS = "gradient", "weights", "initial", "final", "leaf", "saved"
Harmless = dict[Hashable, tuple[int, Difference] | None]  # sites that differed without effect, and their first values
_MOST_NAMES = 1000


@dataclass
class Parting:
    rank: int
    step: int
    blamed: Difference
    proof: Difference  # the first that is part of the training; it may be the blamed one
    others: list[Difference]  # all of that step
    guess: tuple[int, Difference] | None  # a step and a difference in it, which may have led to the blamed one
    since: tuple[int, Difference] | None  # an earlier step in which the blamed line already differed


@dataclass
class Followed:
    parting: Parting | None = None
    last: int = 0  # the last step that was compared
    whole: list[int] = field(default_factory=list)  # the first and the last that both runs finished
    kinds: Counter[str] = field(default_factory=Counter)  # how many events of each kind both runs had
    unread: fp.Site | None = None  # the first value that could not be read, and whose effect no later weights show
    undecided: Difference | None = None  # the first in what may be state of the training
    saved_by_one: dict[str, str] = field(default_factory=dict)  # some names, each with the run that alone saves it
    aside: tuple[int, Difference] | None = None  # the first values that differ without reaching the training
    overflowed: bool = False
    lopsided: bool = False  # only one run had some call of a model


def follow(rank: int, a: Stream, b: Stream, keeps: Callable[[fp.Site], bool], until: int | None) -> Followed:
    followed, sides = Followed(), (Side(a, keeps), Side(b, keeps))
    harmless: Harmless = {}
    latest = None
    while a.step is not None and b.step is not None and (until is None or max(a.step, b.step) <= until):
        step = min(a.step, b.step)
        if a.step != b.step:  # one record begins later
            (a if a.step == step else b).take(step, matching.ROUND)
            continue
        outcome = matching.compare_step(*sides, step)
        followed.last = step
        if a.finished == b.finished == step:
            followed.whole = [*(followed.whole[:1] or [step]), step]
        for side in sides:
            unread = (side.stream.sites[number] for number in sorted(side.unread))
            followed.unread = followed.unread or next((each for each in unread if _is_lost(each, followed, step)), None)
            side.unread.clear()
        followed.overflowed |= outcome.overflowed
        if proof := next((each for each in outcome.differences if each.firm), None):
            if weights := _weights_behind(proof, outcome.differences):
                del outcome.differences[outcome.differences.index(proof) : outcome.differences.index(weights)]
                proof = weights
            blamed = _trace_back(proof, outcome.differences, harmless)
            guess = _guess(blamed, outcome.differences, harmless)
            since = harmless.get(matching.identity(blamed.event.site))
            source = (step, guess) if guess else latest
            followed.parting = Parting(rank, step, blamed, proof, outcome.differences, source, since)
            break
        if guess := next((each for each in outcome.differences if _is_suspect(each, harmless)), None):
            latest = step, guess
        for each in outcome.differences:
            followed.lopsided |= each.event.site.kind == "output" and not (each.a and each.b)
            if not harmless.get(key := matching.identity(each.event.site)):
                harmless[key] = (step, each) if each.differs(fp.OUTPUTS) else None
            _note(followed, step, each)
    followed.kinds = sides[0].totals() & sides[1].totals()
    return followed


def _weights_behind(output: Difference, differences: list[Difference]) -> Difference | None:
    """Without an optimizer, weights are read between the forward pass that used them and its loss."""
    site = output.event.site
    if site.kind not in ("output", "module") or site.phase != "forward" or cause(output) != "operation":
        return None
    first = next((each for each in differences if each.firm and each.event.site.kind in ("leaf", "loss")), None)
    return first if first and first.event.site.kind == "leaf" and first.event.site.phase == "forward" else None


def _is_lost(unreadable: fp.Site, followed: Followed, step: int) -> bool:
    """An input shows in the model's output, and what takes part in a step shows in the weights after it."""
    if unreadable.kind in ("output", "loss") and unreadable.firm:
        return unreadable.phase != "forward" or step not in followed.whole
    return unreadable.kind in ("saved", "final")


def _note(followed: Followed, step: int, difference: Difference) -> None:
    site = difference.event.site
    is_state = any(matching.is_state(event.site) for event in difference[:2] if event)
    if not difference.differs(fp.OUTPUTS):
        alone = not (difference.a and difference.b)
        if alone and is_state and site.kind == "saved" and len(followed.saved_by_one) < _MOST_NAMES:
            followed.saved_by_one[site.name] = "A" if difference.a else "B"
    elif is_state:
        followed.undecided = followed.undecided or difference
    elif _is_worth_a_note(site):
        # What is written to a file matters more than what is only computed.
        keeps_first = followed.aside and (site.kind != "saved" or followed.aside[1].event.site.kind == "saved")
        followed.aside = followed.aside if keeps_first else (step, difference)


def _is_worth_a_note(site: fp.Site) -> bool:
    return site.kind not in ("generator", "field") and site.caveat != "unwritten"


def cause(difference: Difference) -> Cause:
    kind = difference.event.site.kind
    if not (difference.a and difference.b):
        return "control flow"
    if kind in (*NAMED_TENSORS, "converted", "variable", "state", "setting", "backward"):
        return "state"
    if kind in ("input", "loss") or difference.differs(fp.INPUTS):
        return "inputs"
    if difference.differs(fp.GENERATOR):
        return "generator"
    if kind == "batch":
        return "inputs"
    return "constants" if difference.differs(fp.CONSTANTS) else "operation"


def _trace_back(proof: Difference, differences: list[Difference], harmless: Harmless) -> Difference:
    """Follow the differing tensors and generators back from the proof, to a difference that nothing else explains."""
    by_site = {(run, event.number): each for each in differences for run, event in enumerate(each[:2]) if event}
    ancestors, parents, queue = {id(proof): proof}, {}, [proof]
    for here in queue:
        found = [by_site[run, number] for run, event in enumerate(here[:2]) if event for number in event.sources]
        parents[id(here)] = [each for each in found + _first_draw(here, differences) if each is not here]
        for parent in parents[id(here)]:
            if id(parent) not in ancestors:
                ancestors[id(parent)] = parent
                queue.append(parent)
    copies = {id(each) for each in queue if _only_copies(each) and not parents[id(each)]}
    roots = [each for each in queue if id(each) not in copies and copies.issuperset(map(id, parents[id(each)]))]
    # A site that differed in an earlier step without effect is hardly the cause.
    root = min(roots, key=lambda each: (matching.identity(each.event.site) in harmless, each.order), default=proof)
    if root.a and root.b:
        return root
    # Of a line that only one run has, the last operation says the most.
    line = [each for each in queue if not (each.a and each.b) and _line(each) == _line(root)]
    return max(line, key=lambda each: each.order)


def _line(difference: Difference) -> object:
    place = difference.event.site.place
    return place and (place.file, place.line)


def _only_copies(difference: Difference) -> bool:
    event = difference.event
    unchanged = event.values[fp.INPUTS] == event.values[fp.OUTPUTS] and event.site.name != fp.IMPORT
    return unchanged and not (difference.a and difference.b)


def _first_draw(draw: Difference, differences: list[Difference]) -> list[Difference]:
    """Where the global generator was first used differently, if this draw finds it in another state."""
    if not draw.differs(fp.GENERATOR) or draw.event.site.own_generator:
        return []
    draws = (each for each in differences if each.event.site.kind == "op" and each.event.values[fp.GENERATOR])
    moved = (each for each in draws if each.differs(fp.GENERATOR) or not (each.a and each.b) or _resized(each))
    first = next((each for each in moved if not each.event.site.own_generator), None)
    return [first] if first and first.order < draw.order else []


def _resized(difference: Difference) -> bool:
    return bool(difference.a and difference.b and difference.a.layout != difference.b.layout)


def _guess(blamed: Difference, differences: list[Difference], harmless: Harmless) -> Difference | None:
    """Values also travel as Python's numbers, or through numpy, where they cannot be followed."""
    before = (each for each in differences if each.order < blamed.order and _is_suspect(each, harmless))
    return next(before, None)


def _is_suspect(difference: Difference, harmless: Harmless) -> bool:
    site = difference.event.site
    if site.kind == "generator" or not site.place or matching.identity(site) in harmless:
        return False
    if difference.a and difference.b:
        return difference.differs(fp.OUTPUTS)
    return site.kind == "module" or site.name.endswith("_") or bool(difference.event.values[fp.GENERATOR])
