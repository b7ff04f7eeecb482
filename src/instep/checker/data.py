"""The `data` question. Run A answers most of it. Other launches look closer at streams, and follow padding."""

import re
from collections import Counter

from msgspec.structs import replace

from instep.analysis.audit import lanes
from instep.analysis.audit.data import Audit
from instep.analysis.audit.evaluation import Padding
from instep.analysis.audit.repeatability import parting
from instep.checker import limits
from instep.checker.launch import Launch
from instep.checker.session import Session
from instep.findings import Finding, NotChecked, Report
from instep.records import check
from instep.records.plan import Variation

Printed = tuple[str, int]  # a line without its numbers, and which of the numbers in such lines

_REORDERING = {"set-order", "string-hash", "completion-order", "thread-race"}
_MOST_SECONDS = 20  # that an evaluation in full may be expected to take
_NUMBER = re.compile(r"\d\.\d+")
_DIGITS = re.compile(r"[\d\s.-]")
_PROGRESS = re.compile(r"it/s|s/it|%\||/s\]")
_COUNTED = "the count that is summed over the ranks includes the repeats"
_LABEL = "following the padding of the evaluation"


def answer(session: Session) -> Report:
    closer = session.closer
    is_still = bool(closer and closer.variation.still_draws)
    audit = Audit((closer if closer and not is_still else session.first).run)
    report = audit.report()
    if closer and is_still and not report.errors:
        report.findings += Audit(closer.run).without_augmentation()
    report.seen = lanes.lanes(audit.told)
    report.findings += filter(None, (_follow(session, padding) for padding in audit.paddings()[:2]))
    cause = next((each for each in session.report.errors if each.slug in _REORDERING), None)
    effects = [each for each in report.errors if each.slug in ("ranks-overlap", "samples-dropped", "eval-leak")]
    if cause and effects:
        cause.details.append("the ranks also differ from one another in it, so they disagree on their data")
        report.findings = [each for each in report.findings if each not in effects]
        report.not_checked.append(NotChecked("data", f"the ranks disagree on their data until {cause.slug} is fixed"))
    return report


def _follow(session: Session, padding: Padding) -> Finding | None:
    base, padded = session.first, padding.padded
    if padding.ran_whole and (summed := padding.counted_at(base.run)):
        return padding.finding(_COUNTED, summed.place)
    if not base.run.everywhere(check.Summed) and not base.run.everywhere(check.Gathered):
        return None
    unknown = "whether the script removes the repeats from its result was not checked: "
    variation = Variation()
    if not padding.ran_whole:  # scripts find the padding by its position, which shortening moves
        if _is_too_long(session, padding):
            return padding.finding(unknown + "the evaluation is too long to run in full", proven=False)
        variation = Variation(whole_loaders=frozenset(each.loader.number for each in padding.passes))
        base = session.launch(_LABEL, variation=variation)
        if summed := padding.counted_at(base.run):
            return padding.finding(_COUNTED, summed.place)
    # A count of correct answers often stays the same when one sample is exchanged.
    counts = all(number.is_integer() for each in base.run.everywhere(check.Summed) for number in each.numbers)
    for choice in range(3 if counts and base.run.everywhere(check.Summed) else 1):
        swap = replace(variation, swaps=((padded.rank, padded.loader.number),), swap_choice=choice)
        swapped = session.launch(_LABEL, variation=swap)
        at = parting(base.run, swapped.run)
        if base.problem or swapped.problem or (at and at.trains):
            return padding.finding(unknown + "the script does not repeat", proven=False)
        summed = padding.changed_at(base.run, swapped.run)
        if summed or _changed(base, base, swapped):
            return _confirmed(session, padding, (base, swapped), (variation, swap))
    return None


def _is_too_long(session: Session, padding: Padding) -> bool:
    batches = sum(chunk.batches for chunk in padding.padded.chunks)
    passes = sum(each.loader == padding.padded.loader.number for each in session.first.ranks[-1].of(check.PassBegan))
    # Most of a launch goes into starting it and into training, so an evaluation's batch takes well under the mean.
    seconds = session.first.seconds_for(batches * passes) / 10
    return session.limits.head < limits.LIGHT.head or seconds > _MOST_SECONDS


def _confirmed(
    session: Session, padding: Padding, launches: tuple[Launch, Launch], variations: tuple[Variation, Variation]
) -> Finding | None:
    """Timings change too, so a result counts only if it is the same in a second launch of each kind."""
    evidence = "replacing a repeat by another sample changes the result"
    base, swapped = launches
    again = session.launch(_LABEL, variation=variations[0])
    if (summed := padding.changed_at(base.run, swapped.run)) and not padding.changed_at(base.run, again.run):
        return padding.finding(evidence, summed.place)
    changed = _changed(base, again, swapped)
    if changed and changed & _changed(swapped, session.launch(_LABEL, variation=variations[1]), base):
        gathered = {each.place for each in base.run.everywhere(check.Gathered)}
        return padding.finding(f"{evidence} that the script prints", gathered.pop() if len(gathered) == 1 else None)
    return None


def _changed(one: Launch, again: Launch, other: Launch) -> set[Printed]:
    """The numbers that two launches print alike, and a third prints otherwise."""
    repeated, differing = _printed(again), _printed(other)
    steady = [(at, number, differing.get(at, number)) for at, number in _printed(one).items() & repeated.items()]
    # Timings of two digits are often equal by chance.
    return {at for at, mine, theirs in steady if mine != theirs and max(len(mine), len(theirs)) >= 4}


def _printed(launch: Launch) -> dict[Printed, str]:
    """The numbers in rank 0's output, apart from progress bars. Other lines may come and go between launches."""
    numbers: dict[Printed, str] = {}
    seen: Counter[str] = Counter()
    for line in launch.output(0).splitlines():
        wording = _DIGITS.sub("", line)
        for number in () if _PROGRESS.search(line) else _NUMBER.findall(line):
            seen[wording] += 1
            numbers[wording, seen[wording]] = number
    return numbers
