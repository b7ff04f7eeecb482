"""The `data` question. Run A answers most of it. Other launches look closer at streams, and follow padding."""

import re
from collections import Counter

from msgspec.structs import replace

from instep.check import events
from instep.check.analysis import sample_map
from instep.check.answer import Answer
from instep.check.data.analysis.evaluation import EvalPadding
from instep.check.data.analysis.rules import DataAnalysis
from instep.check.launch.plan import Variation
from instep.check.launch.session import Session
from instep.check.launch.supervisor import Launch
from instep.check.shorten import limits
from instep.check.unrepeatable.analysis.repeatability import parting
from instep.report import Finding

PROBES = "instep.check.data.probes.plugin"

Printed = tuple[str, int]  # a line without its numbers, and which of the numbers in such lines

_REORDERING = {"set-order", "string-hash", "completion-order", "thread-race"}
_MOST_SECONDS = 20  # that an evaluation in full may be expected to take
_MOST_PADDINGS = 2  # each takes up to six launches to follow
_NUMBER = re.compile(r"\d\.\d+")
_DIGITS = re.compile(r"[\d\s.-]")
_PROGRESS = re.compile(r"it/s|s/it|%\||/s\]")
_COUNTED = "the count that is summed over the ranks includes the repeats"
_LABEL = "following the padding of the evaluation"


class _LaunchFailed(Exception):
    pass


def answer(session: Session) -> Answer:
    failure = session.closer and session.closer.problem
    closer = None if failure else session.closer
    is_still = bool(closer and closer.variation.still_draws)
    analysis = DataAnalysis((closer if closer and not is_still else session.first).run)
    result = analysis.answer()
    result.gaps += [f"when its iterable datasets were read further, {failure}"] if failure else []
    errors = [each for each in result.findings if each.severity == "error"]
    if closer and is_still and not errors:
        result.findings += DataAnalysis(closer.run).without_augmentation()
    result.seen = sample_map.lanes(analysis.traces)
    for number, padding in enumerate(analysis.paddings()):
        try:
            found = (
                _follow(session, padding)
                if number < _MOST_PADDINGS
                else _not_followed(padding, f"only {_MOST_PADDINGS} loaders are followed")
            )
            result.findings += filter(None, [found])
        except _LaunchFailed as problem:
            result.gaps.append(f"the evaluation is padded, and in a run to follow the padding, {problem}")
    cause = next((each for each in session.report.errors if each.slug in _REORDERING), None)
    effects = [each for each in errors if each.slug in ("ranks-overlap", "samples-dropped", "eval-leak")]
    if cause and effects:
        cause.details.append("the ranks also differ from one another in it, so they disagree on their data")
        result.findings = [each for each in result.findings if each not in effects]
        result.gaps.append(f"the ranks disagree on their data until {cause.slug} is fixed")
    return result


def _launch(session: Session, variation: Variation) -> Launch:
    launch = session.launch(_LABEL, variation=variation)
    if launch.problem:
        raise _LaunchFailed(launch.problem)
    return launch


def _not_followed(padding: EvalPadding, why: str) -> Finding:
    return padding.finding(
        f"whether the script removes the repeats from its result was not checked: {why}", proven=False
    )


def _follow(session: Session, padding: EvalPadding) -> Finding | None:
    base, padded = session.first, padding.padded
    if padding.ran_whole and (summed := padding.counted_at(base.run)):
        return padding.finding(_COUNTED, summed.place)
    if not base.run.everywhere(events.Summed) and not base.run.everywhere(events.Gathered):
        return None
    variation = Variation()
    if not padding.ran_whole:  # scripts find the padding by its position, which shortening moves
        if _is_too_long(session, padding):
            return _not_followed(padding, "the evaluation is too long to run in full")
        variation = Variation(whole_loaders=frozenset(each.loader.number for each in padding.passes))
        base = _launch(session, variation)
        if summed := padding.counted_at(base.run):
            return padding.finding(_COUNTED, summed.place)
    # A count of correct answers often stays the same when one sample is exchanged.
    counts = all(number.is_integer() for each in base.run.everywhere(events.Summed) for number in each.numbers)
    for choice in range(3 if counts and base.run.everywhere(events.Summed) else 1):
        swap = replace(variation, swaps=((padded.rank, padded.loader.number),), swap_choice=choice)
        swapped = _launch(session, swap)
        at = parting(base.run, swapped.run)
        if at and at.trains:
            return _not_followed(padding, "the script does not repeat")
        summed = padding.changed_at(base.run, swapped.run)
        if summed or _changed(base, base, swapped):
            return _confirmed(session, padding, (base, swapped), (variation, swap))
    return None


def _is_too_long(session: Session, padding: EvalPadding) -> bool:
    batches = sum(chunk.batches for chunk in padding.padded.chunks)
    passes = sum(each.loader == padding.padded.loader.number for each in session.first.ranks[-1].of(events.PassBegan))
    # Most of a launch goes into starting it and into training, so an evaluation's batch takes well under the mean.
    seconds = session.first.seconds_for(batches * passes) / 10
    return session.limits.head < limits.LIGHT.head or seconds > _MOST_SECONDS


def _confirmed(
    session: Session, padding: EvalPadding, launches: tuple[Launch, Launch], variations: tuple[Variation, Variation]
) -> Finding | None:
    """Timings change too, so a result counts only if it is the same in a second launch of each kind."""
    evidence = "replacing a repeat by another sample changes the result"
    base, swapped = launches
    again = _launch(session, variations[0])
    if (summed := padding.changed_at(base.run, swapped.run)) and not padding.changed_at(base.run, again.run):
        return padding.finding(evidence, summed.place)
    changed = _changed(base, again, swapped)
    if changed and changed & _changed(swapped, _launch(session, variations[1]), base):
        gathered = {each.place for each in base.run.everywhere(events.Gathered)}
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
