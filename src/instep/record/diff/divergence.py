"""Follows one rank through both runs, and picks the difference that is to blame."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from instep.record import events
from instep.record.diff import matching
from instep.record.diff.matching import EventDifference, PendingEvents
from instep.record.reader import EventReader

Cause = Literal["control flow", "inputs", "constants", "generator", "operation", "state"]
NAMED_TENSORS = "gradient", "weights", "initial", "final", "leaf", "saved"
Harmless = dict[
    Hashable, tuple[int, EventDifference] | None
]  # sites that differed without effect, and their first values
_MOST_NAMES = 1000  # of values that only one run saves; keys may be the ids of samples


@dataclass
class Divergence:
    rank: int
    step: int
    blamed: EventDifference
    proof: EventDifference  # the first that is part of the training; it may be the blamed one
    others: list[EventDifference]  # all of that step
    guess: tuple[int, EventDifference] | None  # a step and a difference in it, which may have led to the blamed one
    since: tuple[int, EventDifference] | None  # an earlier step in which the blamed line already differed


@dataclass
class RankComparison:
    divergence: Divergence | None = None
    last: int = 0  # the last step that was compared
    whole: list[int] = field(default_factory=list)  # the first and the last that both runs finished
    kinds: Counter[str] = field(default_factory=Counter)  # how many events of each kind both runs had
    unread: events.Site | None = None  # the first value that could not be read, and whose effect no later weights show
    undecided: EventDifference | None = None  # the first in what may be state of the training
    saved_by_one: dict[str, str] = field(default_factory=dict)  # some names, each with the run that alone saves it
    side_difference: tuple[int, EventDifference] | None = (
        None  # the first values that differ without reaching the training
    )
    overflowed: bool = False
    unequal_calls: bool = False  # only one run had some call of a model


def compare_rank(
    rank: int, a: EventReader, b: EventReader, keeps: Callable[[events.Site], bool], until: int | None
) -> RankComparison:
    compared, sides = RankComparison(), (PendingEvents(a, keeps), PendingEvents(b, keeps))
    harmless: Harmless = {}
    latest = None
    while a.step is not None and b.step is not None and (until is None or max(a.step, b.step) <= until):
        step = min(a.step, b.step)
        if a.step != b.step:  # one record begins later
            (a if a.step == step else b).take(step, matching.EVENTS_AT_ONCE)
            continue
        outcome = matching.compare_step(*sides, step)
        compared.last = step
        if a.finished == b.finished == step:
            compared.whole = [*(compared.whole[:1] or [step]), step]
        for side in sides:
            unread = (side.stream.sites[number] for number in sorted(side.unread))
            compared.unread = compared.unread or next((each for each in unread if _is_lost(each, compared, step)), None)
            side.unread.clear()
        compared.overflowed |= outcome.overflowed
        if proof := next((each for each in outcome.differences if each.decisive), None):
            if weights := _weights_behind(proof, outcome.differences):
                del outcome.differences[outcome.differences.index(proof) : outcome.differences.index(weights)]
                proof = weights
            blamed = _trace_back(proof, outcome.differences, harmless)
            guess = _guess(blamed, outcome.differences, harmless)
            since = harmless.get(matching.identity(blamed.event.site))
            source = (step, guess) if guess else latest
            compared.divergence = Divergence(rank, step, blamed, proof, outcome.differences, source, since)
            break
        if guess := next((each for each in outcome.differences if _is_possible_source(each, harmless)), None):
            latest = step, guess
        for each in outcome.differences:
            compared.unequal_calls |= each.event.site.kind == "output" and not (each.a and each.b)
            if not harmless.get(key := matching.identity(each.event.site)):
                harmless[key] = (step, each) if each.differs(events.OUTPUTS) else None
            _note(compared, step, each)
    compared.kinds = sides[0].totals() & sides[1].totals()
    return compared


def _weights_behind(output: EventDifference, differences: list[EventDifference]) -> EventDifference | None:
    """Without an optimizer, weights are read between the forward pass that used them and its loss."""
    site = output.event.site
    if site.kind not in ("output", "module") or site.phase != "forward" or cause(output) != "operation":
        return None
    first = next((each for each in differences if each.decisive and each.event.site.kind in ("leaf", "loss")), None)
    return first if first and first.event.site.kind == "leaf" and first.event.site.phase == "forward" else None


def _is_lost(unreadable: events.Site, compared: RankComparison, step: int) -> bool:
    """An input shows in the model's output, and what takes part in a step shows in the weights after it."""
    if unreadable.kind in ("output", "loss") and unreadable.decisive:
        return unreadable.phase != "forward" or step not in compared.whole
    return unreadable.kind in ("saved", "final")


def _note(compared: RankComparison, step: int, difference: EventDifference) -> None:
    site = difference.event.site
    is_state = all(matching.is_state(event.site) for event in difference[:2] if event)
    if not difference.differs(events.OUTPUTS):
        alone = not (difference.a and difference.b)
        if alone and is_state and site.kind == "saved" and len(compared.saved_by_one) < _MOST_NAMES:
            compared.saved_by_one[site.name] = "A" if difference.a else "B"
    elif is_state:
        compared.undecided = compared.undecided or difference
    elif _is_worth_a_note(site):
        # What is written to a file matters more than what is only computed.
        keeps_first = compared.side_difference and (
            site.kind != "saved" or compared.side_difference[1].event.site.kind == "saved"
        )
        compared.side_difference = compared.side_difference if keeps_first else (step, difference)


def _is_worth_a_note(site: events.Site) -> bool:
    return site.kind not in ("generator", "field") and site.caveat != "unwritten"


def cause(difference: EventDifference) -> Cause:
    kind = difference.event.site.kind
    if not (difference.a and difference.b):
        return "control flow"
    if kind in (*NAMED_TENSORS, "converted", "variable", "state", "setting", "backward"):
        return "state"
    if kind in ("input", "loss") or difference.differs(events.INPUTS):
        return "inputs"
    if difference.differs(events.GENERATOR):
        return "generator"
    if kind == "batch":
        return "inputs"
    return "constants" if difference.differs(events.CONSTANTS) else "operation"


def _trace_back(proof: EventDifference, differences: list[EventDifference], harmless: Harmless) -> EventDifference:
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


def _line(difference: EventDifference) -> object:
    place = difference.event.site.place
    return place and (place.file, place.line)


def _only_copies(difference: EventDifference) -> bool:
    event = difference.event
    unchanged = event.values[events.INPUTS] == event.values[events.OUTPUTS] and event.site.name != events.IMPORT
    return unchanged and not (difference.a and difference.b)


def _first_draw(draw: EventDifference, differences: list[EventDifference]) -> list[EventDifference]:
    """Where the global generator was first used differently, if this draw finds it in another state."""
    if not draw.differs(events.GENERATOR) or draw.event.site.own_generator:
        return []
    draws = (each for each in differences if each.event.site.kind == "op" and each.event.values[events.GENERATOR])
    moved = (each for each in draws if each.differs(events.GENERATOR) or not (each.a and each.b) or _resized(each))
    first = next((each for each in moved if not each.event.site.own_generator), None)
    return [first] if first and first.order < draw.order else []


def _resized(difference: EventDifference) -> bool:
    return bool(difference.a and difference.b and difference.a.layout != difference.b.layout)


def _guess(blamed: EventDifference, differences: list[EventDifference], harmless: Harmless) -> EventDifference | None:
    """Values also travel as Python's numbers, or through numpy, where they cannot be followed."""
    before = (each for each in differences if each.order < blamed.order and _is_possible_source(each, harmless))
    return next(before, None)


def _is_possible_source(difference: EventDifference, harmless: Harmless) -> bool:
    site = difference.event.site
    if site.kind == "generator" or not site.place or matching.identity(site) in harmless:
        return False
    if difference.a and difference.b:
        return difference.differs(events.OUTPUTS)
    return site.kind == "module" or site.name.endswith("_") or bool(difference.event.values[events.GENERATOR])
